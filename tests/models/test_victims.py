import warnings
import zipfile
from functools import partial

import numpy as np
import pytest
import timm
import tiny
import torch
import torchvision
import victims
from PIL import Image
from torch import nn
from torch.nn.utils import prune

from dpo_lightning.exceptions import InputError
from dpo_lightning.models.class_groups import parse_class_map
from dpo_lightning.models.fingerprint import get_exact_metadata, has_same_behavior, is_same_model
from dpo_lightning.models.spec import ModelSpec, parse_models
from dpo_lightning.models.zoo import load_with_fingerprint

PIXELS = tiny.create_images(7)[0]
IMAGES = PIXELS / 255
LOGITS = victims.predict(IMAGES)
NORMALIZATION = {"mean": 0.5, "std": 0.25}
PREPROCESSING = {"size": tiny.SIZE, **NORMALIZATION}


def load_victim(model, gradient=False, **fields):
    (spec,) = parse_models({"model": model, **fields})
    return load_with_fingerprint(spec, IMAGES[:2], gradient)


def load_converted(convert, **fields):
    return load_victim(lambda images: convert(victims.predict(images)), **fields)


@pytest.mark.parametrize(
    "convert",
    [
        lambda z: z.numpy(),
        lambda z: z.tolist(),
        lambda z: list(z),
        lambda z: [z.double().numpy()],
        lambda z: (z, None),
        lambda z: {"out": z, "aux": -z},
        lambda z: {"head": z},
        lambda z: [{"label": 0, "scores": row.tolist()} for row in z],
        lambda z: z.squeeze(),
        lambda z: z[..., None, None],
        lambda z: z.softmax(1),
        lambda z: {"probabilities": z.softmax(1).numpy()},
    ],
)
@pytest.mark.parametrize("count", [1, 2, 4, 7])
def test_victim_output_gives_network_probabilities(convert, count):
    logits = load_converted(convert).classifier(IMAGES[:count])
    torch.testing.assert_close(logits.log_softmax(1), LOGITS[:count].log_softmax(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("convert", [lambda y: y, lambda y: y.numpy()[:, None], lambda y: {"label": y.tolist()}])
def test_victim_labels_are_predictions(convert):
    loaded = load_converted(lambda z: convert(z.argmax(1)), classes=4)
    assert loaded.metadata["output"] == "labels"
    assert torch.equal(loaded.classifier(IMAGES).argmax(1), LOGITS.argmax(1))


@pytest.mark.parametrize(
    ("convert", "fields"), [(lambda z: z[:, :1], {}), (lambda z: z[:, 0].sigmoid(), {"output": "probabilities"})]
)
def test_single_output_is_that_of_class_one(convert, fields):
    probabilities = load_converted(convert, **fields).classifier(IMAGES).softmax(1)
    torch.testing.assert_close(probabilities[:, 1], LOGITS[:, 0].sigmoid())


@pytest.mark.parametrize(
    ("convert", "fields", "message"),
    [
        (lambda z: z.argmax(1), {}, "set its `classes`"),
        (lambda z: z.argmax(1) + 4, {"classes": 4}, "not an index from 0 to 3"),
        (lambda z: z[:, 0].sigmoid(), {}, "ambiguous. Set its `output`"),
        (lambda z: z, {"output": "probabilities"}, "returned the probability"),
        (lambda z: ["cat"] * len(z), {}, "labels as class indices"),
        (lambda z: {"a": z, "b": z}, {}, "has the outputs a of shape .*, b of shape .*Set its `output_name`"),
        (lambda z: {"output": z.repeat(1, 2), "linear_1": z}, {}, "output of shape .*, linear_1 of .*`output_name`"),
        (lambda z: {"a": z}, {"output_name": "b"}, "has the outputs a of"),
        (lambda z: z * torch.nan, {}, "NaN"),
        (lambda z: z, {"gradient": True}, "A surrogate must be an nn.Module"),
    ],
)
def test_invalid_victim_error_names_cause(convert, fields, message):
    with pytest.raises(InputError, match=message):
        load_converted(convert, **fields)


@pytest.mark.parametrize(
    ("convert", "fields"),
    [
        (lambda z: {"output": z, "embedding": z.repeat(1, 2)}, {}),
        (lambda z: {"output": z, "relu_1": z.repeat(1, 2)}, {"classes": 4}),
        (lambda z: {"output": z.repeat(1, 2), "scores": z}, {}),
        (lambda z: {"output": z.repeat(1, 2), "linear_1": z}, {"output_name": "linear_1"}),
    ],
)
def test_output_named_output_is_read_only_if_it_cannot_be_an_embedding(convert, fields):
    torch.testing.assert_close(load_converted(convert, **fields).classifier(IMAGES), LOGITS)


def test_import_path_names_function_or_its_factory():
    torch.testing.assert_close(load_victim("victims:predict", args={"scale": 2}).classifier(IMAGES), 2 * LOGITS)
    loaded = load_victim("victims:create_predictor", args={"seed": 3}, classes=4)
    assert torch.equal(loaded.classifier(IMAGES).argmax(1), LOGITS.argmax(1))


def test_batch_dependent_victim_gets_single_images():
    loaded = load_converted(lambda z: z / z.abs().max())
    torch.testing.assert_close(loaded.classifier(IMAGES), LOGITS / LOGITS.abs().amax(1, keepdim=True))


def test_identity_recognizes_wrapped_surrogate_and_separates_other_weights():
    surrogate = load_victim(tiny.Net(3), gradient=True, **PREPROCESSING).metadata
    for loaded in (
        load_converted(lambda z: z.softmax(1).numpy()),
        load_victim(victims.create_predictor(3), classes=4),
        load_victim(victims.predict_with_torch_noise),
        load_victim(victims.predict_with_unseeded_noise),
    ):
        assert is_same_model(loaded.metadata, surrogate)
    assert not is_same_model(load_victim(victims.create_predictor(4), classes=4).metadata, surrogate)


def test_identity_covers_array_that_probes_cannot_detect():
    def predict_labels(weights, images):
        return (images.flatten(1).numpy() @ weights).argmax(1)

    weights = np.random.default_rng(0).standard_normal((3 * tiny.SIZE**2, 4))
    first, second, changed = (
        load_victim(partial(predict_labels, weights * scale), classes=4).metadata for scale in (1, 1, 1.0001)
    )
    assert first == second
    assert changed["probes"] == first["probes"]
    assert get_exact_metadata(changed) != get_exact_metadata(first)
    assert not has_same_behavior(changed, first)


def create_network(channels=3, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 14 * 14, 5)).eval()


@pytest.mark.filterwarnings("ignore")
def test_statically_quantized_victim_matches_itself_and_is_hashed():
    from torch.ao import quantization

    def quantize_network(seed):
        network = nn.Sequential(quantization.QuantStub(), create_network(seed=seed), quantization.DeQuantStub()).eval()
        network.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        network = quantization.prepare(network)
        network(IMAGES)
        return quantization.convert(network)

    networks = [quantize_network(seed) for seed in (0, 1)]
    first, second = (load_victim(network, size=16, mean=0, std=1) for network in networks)
    assert torch.equal(first.classifier(IMAGES), networks[0](IMAGES))
    assert first.metadata["weights"] != second.metadata["weights"]
    assert not is_same_model(first.metadata, second.metadata)


def test_pruned_victim_loads_as_object_and_as_checkpoint(tmp_path):
    network = prune.l1_unstructured(tiny.Net(3), "patterns", 0.5)
    torch.save(network.state_dict(), tmp_path / "pruned.pt")
    expected = network((IMAGES - 0.5) / 0.25)
    for model, fields in ((network, {}), ("tiny:Net", {"checkpoint": tmp_path / "pruned.pt"})):
        torch.testing.assert_close(load_victim(model, **fields, **PREPROCESSING).classifier(IMAGES), expected)


@pytest.mark.parametrize("gradient", [False, True])
def test_greyscale_model_receives_luma(gradient):
    network = create_network(channels=1)
    images = [Image.fromarray(pixels.permute(1, 2, 0).numpy()).convert("L") for pixels in PIXELS]
    expected = network((torch.tensor(np.stack(images))[:, None] / 255 - 0.5) / 0.25)
    logits = load_victim(network, gradient, **PREPROCESSING).classifier(IMAGES)
    torch.testing.assert_close(logits, expected, atol=0.01, rtol=0)


class GreyscalePerceptron(nn.Linear):
    def forward(self, images):
        return super().forward(images.reshape(-1, self.in_features))


@pytest.mark.parametrize("gradient", [False, True])
def test_greyscale_model_without_convolution_gets_one_channel(gradient):
    assert load_victim(GreyscalePerceptron(256, 3), gradient, **PREPROCESSING).metadata["mean"] == [0.5]


def test_failing_callable_is_not_retried_on_greyscale():
    with pytest.raises(InputError, match="failed on RGB images of 16 pixels"):
        load_victim(lambda images: images.reshape(len(images), 256))


def export_program(path, batch_size=2, dynamic_shapes=None):
    example = (torch.rand(batch_size, 3, 16, 16),)
    torch.export.save(torch.export.export(tiny.Net(3), example, dynamic_shapes=dynamic_shapes), path)
    return path


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_exported_program_matches_network_at_any_batch_size(tmp_path, is_dynamic):
    shapes = ({0: torch.export.Dim("batch", min=3, max=5)},) if is_dynamic else None
    path = export_program(tmp_path / "net.pt2", 3, shapes)
    loaded = load_victim(path, **NORMALIZATION)
    torch.testing.assert_close(loaded.classifier(IMAGES), LOGITS)
    assert is_same_model(loaded.metadata, load_victim(tiny.Net(3), **PREPROCESSING).metadata)
    with pytest.raises(InputError, match="net.pt2 has no metadata for mean and std"):
        load_victim(path)


class FileCreator:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_exported_program_with_pickled_object_is_refused_before_loading(tmp_path):
    torch.save(FileCreator(tmp_path / "marker"), tmp_path / "inputs.pt")
    with (
        zipfile.ZipFile(export_program(tmp_path / "net.pt2")) as original,
        zipfile.ZipFile(tmp_path / "pickled.pt2", "w") as archive,
    ):
        for name in original.namelist():
            is_inputs = "sample_inputs" in name
            archive.writestr(name, (tmp_path / "inputs.pt").read_bytes() if is_inputs else original.read(name))
    with pytest.raises(InputError, match="pickled objects"):
        load_victim(tmp_path / "pickled.pt2", **NORMALIZATION)
    assert not (tmp_path / "marker").exists()


def write_onnx(path, weights, shape, external=False):
    """Write a linear classifier of the flattened input."""
    onnx = pytest.importorskip("onnx")
    helper, float32 = onnx.helper, onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("MatMul", ["flat", "w"], ["y"])],
        "linear",
        [helper.make_tensor_value_info("x", float32, shape)],
        [helper.make_tensor_value_info("y", float32, [shape[0], 4])],
        [onnx.numpy_helper.from_array(weights.numpy(), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    helper.set_model_props(model, {"mean": "[0.5, 0.5, 0.5]", "std": "0.25"})
    onnx.save(model, path, save_as_external_data=external, location="weights.bin")
    return path


@pytest.mark.parametrize("shape", [["N", 3, 16, 16], [1, 3, 16, 16], [4, 16, 16, 3]])
def test_onnx_file_matches_matrix_product(tmp_path, shape):
    pytest.importorskip("onnxruntime")
    weights, images = victims.NETWORK.patterns.T, (IMAGES - 0.5) / 0.25
    (spec,) = parse_models(str(write_onnx(tmp_path / "a+b.onnx", weights, shape)))
    expected = (images.permute(0, 2, 3, 1) if shape[3] == 3 else images).flatten(1) @ weights
    torch.testing.assert_close(load_with_fingerprint(spec, IMAGES[:2]).classifier(IMAGES), expected)
    assert spec.label == "a+b.onnx"


def test_onnx_identity_covers_external_data(tmp_path):
    pytest.importorskip("onnxruntime")
    paths = [tmp_path / name / "net.onnx" for name in "ab"]
    for path, scale in zip(paths, (1, 1.0001), strict=True):
        path.parent.mkdir()
        write_onnx(path, scale * victims.NETWORK.patterns.T, ["N", 3, 16, 16], external=True)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert load_victim(paths[0]).metadata["weights"] != load_victim(paths[1]).metadata["weights"]


@pytest.mark.parametrize(
    ("name", "create"),
    [
        ("test_resnet.r160_in1k", partial(timm.create_model, "test_resnet")),
        ("torchvision:squeezenet1_1/DEFAULT", torchvision.models.squeezenet1_1),
    ],
)
def test_class_count_comes_from_checkpoint_head(tmp_path, name, create):
    network = create(num_classes=10).eval()
    torch.save(network.state_dict(), tmp_path / "tuned.pt")
    loaded = load_victim(name, checkpoint=tmp_path / "tuned.pt", size=32, mean=0, std=1)
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(loaded.classifier(images), network(images))


def test_torchvision_default_is_recorded_as_its_version():
    assert ModelSpec("torchvision:resnet50/DEFAULT").get_config() == "torchvision:resnet50/IMAGENET1K_V2"


def test_class_map_sums_probabilities():
    loaded = load_victim(tiny.Net(3), gradient=True, class_map=[3, "0..1"], **PREPROCESSING)
    probabilities = LOGITS.softmax(1)
    expected = torch.stack([probabilities[:, 3], probabilities[:, :2].sum(1)], 1)
    torch.testing.assert_close(loaded.classifier(IMAGES).softmax(1), expected / expected.sum(1, keepdim=True))
    assert parse_class_map("1..3") == [[1], [2], [3]]
    assert parse_class_map(["n01443537", [0, "5..6"]]) == [[1], [0, 5, 6]]


@pytest.mark.parametrize("class_map", [[0], [0, [0, 1]], [0, "3..1"], [0, "cat"], [0, 1.5], [0, -1], [0, 4], {"a": 1}])
def test_invalid_class_map_is_refused(class_map):
    with pytest.raises(InputError, match="class_map"):
        load_victim(tiny.Net(), class_map=class_map, **PREPROCESSING)


class EmbeddingNet(nn.Module):
    """Returns an embedding of 8 values and the logits, in the container that `pack` creates."""

    def __init__(self, pack=lambda embedding, logits: (embedding, logits)):
        super().__init__()
        self.body, self.head, self.pack = tiny.Net(3, classes=8), nn.Linear(8, 4), pack

    def forward(self, images):
        embedding = self.body(images.float())
        return self.pack(embedding, self.head(embedding))


def export_file(network, path, dtype=torch.float32):
    example = (torch.zeros(2, 3, 16, 16, dtype=dtype),)
    if path.suffix == ".pt2":
        torch.export.save(torch.export.export(network, example), path)
    else:
        pytest.importorskip("onnxruntime")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(network, example, path, output_names=["embedding", "class_logits"], dynamo=False)
    return path


@pytest.mark.parametrize(
    ("form", "name"), [("surrogate", 1), ("victim", 1), ("net.pt2", 1), ("net.onnx", "class_logits")]
)
def test_embedding_before_logits_is_rejected_until_output_is_named(tmp_path, form, name):
    network, gradient = EmbeddingNet().eval(), form == "surrogate"
    model = export_file(network, tmp_path / form) if "." in form else network
    with pytest.raises(InputError, match=rf"shape \(\d, 8\), {name} of shape \(\d, 4\). Set its `output_name`"):
        load_victim(model, gradient, size=16, mean=0, std=1)
    loaded = load_victim(model, gradient, size=16, mean=0, std=1, output_name=name)
    torch.testing.assert_close(loaded.classifier(IMAGES), network(IMAGES)[1])
    assert (loaded.metadata["output_name"], loaded.metadata["classes"]) == (name, 4)


@pytest.mark.parametrize("gradient", [False, True])
def test_logits_before_embedding_are_recognized_by_the_head(gradient):
    network = EmbeddingNet(lambda embedding, logits: (logits, embedding))
    loaded = load_victim(network, gradient, size=16, mean=0, std=1)
    torch.testing.assert_close(loaded.classifier(IMAGES), network(IMAGES)[0])


@pytest.mark.parametrize("filename", ["net.onnx", "net.pt2"])
def test_uint8_file_gets_levels_and_rejects_normalization(tmp_path, filename):
    network = EmbeddingNet().eval()
    path = export_file(network, tmp_path / filename, torch.uint8)
    name = "class_logits" if path.suffix == ".onnx" else 1
    for fields in ({"mean": 0.5, "std": 0.5}, {"std": "1/255"}):
        with pytest.raises(InputError, match="takes uint8 levels.*set mean 0 and std 1"):
            load_victim(path, output_name=name, **fields)
    for fields in ({}, {"mean": 0, "std": 1}):
        logits = load_victim(path, output_name=name, **fields).classifier(IMAGES)
        torch.testing.assert_close(logits, network(PIXELS)[1], rtol=1e-4, atol=1e-3)
