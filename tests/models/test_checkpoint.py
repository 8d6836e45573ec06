import subprocess
import tarfile
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import lightning
import numpy as np
import pytest
import timm
import tiny
import torch
from lightning.fabric.utilities.data import AttributeDict
from safetensors.torch import save_file
from torch import nn

from dpo_lightning.exceptions import InputError
from dpo_lightning.models.checkpoint import Checkpoint
from dpo_lightning.models.spec import ModelSpec
from dpo_lightning.models.validation import load_model
from dpo_lightning.models.zoo import Zoo

STATE = tiny.Net(seed=3).state_dict()


def load_checkpoint(network, path, ema=True):
    Checkpoint(path, ema).load_weights(network)


def add_prefix(prefix):
    return {prefix + key: value.clone() for key, value in STATE.items()}


def assert_loads(path):
    network = tiny.Net(seed=0)
    load_checkpoint(network, path)
    torch.testing.assert_close(network.state_dict(), STATE, rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "model._orig_mod.module."])
@pytest.mark.parametrize(("name", "save"), [("w.pth", torch.save), ("w.safetensors", save_file)])
def test_load_checkpoint_strips_any_prefix(tmp_path, prefix, name, save):
    save(add_prefix(prefix), tmp_path / name)
    assert_loads(tmp_path / name)


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "model", "net"])
def test_load_checkpoint_ignores_training_state(tmp_path, key):
    training_state = {
        "args": Namespace(data=Path("photos"), device=torch.device("cpu")),
        "best": np.float64(0.9),
        "curve": np.arange(3),
        "history": defaultdict(list, loss=[1.0]),
        "settings": AttributeDict(rate=0.1),
    }
    torch.save({key: add_prefix("module."), **training_state}, tmp_path / "w.pt")
    assert_loads(tmp_path / "w.pt")


class FineTunedModule(lightning.LightningModule):
    def __init__(self, data):
        super().__init__()
        self.save_hyperparameters()
        self.model = tiny.Net(seed=3)
        self.loss = torch.nn.CrossEntropyLoss(weight=torch.ones(4))


def test_load_checkpoint_reads_lightning_checkpoint(tmp_path):
    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(FineTunedModule(Path("photos")))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_loads(tmp_path / "last.ckpt")


class FileCreator:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_load_checkpoint_executes_no_code(tmp_path):
    torch.save({"state_dict": STATE, "extra": FileCreator(tmp_path / "ran")}, tmp_path / "w.pt")
    assert_loads(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"patterns": STATE["patterns"]}, 'Missing key.*"kernel"'),
        ({"module.patterns": STATE["patterns"]}, r'Missing key\(s\) in state_dict: "kernel"'),
        (STATE | {"bias": torch.ones(4)}, 'Unexpected key.*"bias"'),
        (tiny.Net(classes=5).state_dict(), "`classes`.*size mismatch"),
        (
            add_prefix("model.") | tiny.Net(4).state_dict(prefix="teacher."),
            "more than once, under 'model.' and 'teacher.'",
        ),
        (STATE | tiny.Net(4).state_dict(prefix="module."), "more than once, under '' and 'module.'"),
        (add_prefix("backbone.") | {"head.weight": torch.ones(4, 4)}, "layers outside 'backbone.'.*head.weight"),
        (tiny.Net(), r"torch.save\(model.state_dict"),
        ({0: torch.ones(1)}, "contains no state dict"),
        ({}, "contains no state dict"),
    ],
)
def test_load_checkpoint_rejects_mismatched_state(tmp_path, content, message):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(InputError, match=message):
        load_checkpoint(tiny.Net(), tmp_path / "w.pt")


@pytest.mark.parametrize(("name", "save"), [("w.pth", torch.save), ("w.safetensors", save_file)])
@pytest.mark.parametrize("byte_count", [0, 500])
def test_load_checkpoint_rejects_truncated_file(tmp_path, name, save, byte_count):
    save(add_prefix(""), tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:byte_count])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        load_checkpoint(tiny.Net(), tmp_path / name)


def test_load_checkpoint_offers_working_conversion_for_legacy_file(tmp_path):
    path = tmp_path / "user's $model (1).pth"
    torch.save({"state_dict": STATE, "args": Namespace(epochs=3)}, path, _use_new_zipfile_serialization=False)
    original_content = path.read_bytes()
    with pytest.raises(InputError, match="before 1.6") as error:
        load_checkpoint(tiny.Net(), path)
    subprocess.run(str(error.value).splitlines()[-1], shell=True, check=True)
    assert_loads(tmp_path / "user's $model (1)-converted.pth")
    assert path.read_bytes() == original_content


@pytest.mark.parametrize(("member_name", "message"), [("sys_info", "before 1.6"), ("photo.png", "is damaged")])
def test_load_checkpoint_reports_only_torch_tar_archive_as_legacy(tmp_path, member_name, message):
    with tarfile.open(tmp_path / "model.pth", "w") as archive:
        archive.addfile(tarfile.TarInfo(member_name))
    with pytest.raises(InputError, match=message):
        load_checkpoint(tiny.Net(), tmp_path / "model.pth")


OTHER_STATE = tiny.Net(seed=4).state_dict()
CHECKPOINT_LAYOUTS = {
    "timm": lambda plain, ema: {"state_dict": plain, "state_dict_ema": ema},
    "DeiT": lambda plain, ema: {"model": plain, "model_ema": ema},
    "torchvision": lambda plain, ema: {
        "model": plain,
        "model_ema": {"n_averaged": torch.tensor(3)} | {f"module.{key}": value for key, value in ema.items()},
    },
    "training loop": lambda plain, ema: {"model_state_dict": plain, "ema_state_dict": ema},
    "Lightning": lambda plain, ema: {
        "state_dict": {f"model.{key}": value for key, value in plain.items()}
        | {f"model_ema.module.{key}": value for key, value in ema.items()}
    },
}


@pytest.mark.parametrize("create_checkpoint", CHECKPOINT_LAYOUTS.values(), ids=CHECKPOINT_LAYOUTS)
def test_load_checkpoint_prefers_ema_weights_unless_disabled(tmp_path, create_checkpoint):
    torch.save(create_checkpoint(OTHER_STATE, STATE), tmp_path / "w.pt")
    assert_loads(tmp_path / "w.pt")
    network = tiny.Net()
    load_checkpoint(network, tmp_path / "w.pt", ema=False)
    torch.testing.assert_close(network.state_dict(), OTHER_STATE, rtol=0, atol=0)


@pytest.mark.parametrize("ema_state", [STATE, None])
def test_load_checkpoint_selects_same_weights_as_timm(tmp_path, ema_state):
    torch.save({"state_dict": OTHER_STATE, "state_dict_ema": ema_state}, tmp_path / "w.pt")
    network, expected = tiny.Net(), tiny.Net()
    load_checkpoint(network, tmp_path / "w.pt")
    timm.models.load_checkpoint(expected, str(tmp_path / "w.pt"))
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_stored_member_reloads_the_weights_that_its_run_scored(tmp_path):
    torch.save({"state_dict": OTHER_STATE, "state_dict_ema": STATE}, tmp_path / "w.pt")
    released_config = tiny.create_spec(0, checkpoint=str(tmp_path / "w.pt"))
    (current_config,) = Zoo(None, released_config).get_config()["test"]
    for config, expected in ((released_config, OTHER_STATE), (current_config, STATE)):
        (member,) = Zoo.restore_members([("test", config)])
        network = load_model(member.spec, tiny.create_images(2)[0] / 255).classifier.network
        torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [lambda module: torch.compile(module, backend="eager"), nn.DataParallel])
def test_load_checkpoint_ignores_wrapper_of_submodule(tmp_path, wrap):
    torch.save(nn.Sequential(wrap(tiny.Net(3)), nn.BatchNorm1d(4)).state_dict(), tmp_path / "w.pt")
    for network in (nn.Sequential(module, nn.BatchNorm1d(4)) for module in (tiny.Net(), wrap(tiny.Net()))):
        load_checkpoint(network, tmp_path / "w.pt")
        assert torch.equal(next(network.parameters()), STATE["patterns"])


@pytest.mark.parametrize(
    "state",
    [
        add_prefix("model.") | add_prefix("teacher."),
        add_prefix("model.") | add_prefix("model._orig_mod."),
        STATE | add_prefix("module."),
        {f"model.{key}": value for key, value in STATE.items()} | {"stem.weight": STATE["kernel"]},
    ],
)
def test_load_checkpoint_accepts_equal_copies_and_aliases(tmp_path, state):
    torch.save(state, tmp_path / "w.pt")
    assert_loads(tmp_path / "w.pt")


IMAGES = tiny.create_images(4)[0] / 255


class GainNet(tiny.Net):
    def __init__(self, gain=1, classes=4, seed=0):
        super().__init__(seed, classes)
        self.gain = gain

    def forward(self, images):
        return super().forward(self.gain * images)


class LightningNet(lightning.LightningModule):
    def __init__(self, gain=1, classes=4, data=None):
        super().__init__()
        self.save_hyperparameters()
        self.model = GainNet(gain, classes, seed=3)

    def forward(self, images):
        return self.model(images)


class KeywordLightningNet(lightning.LightningModule):
    """Creates its network late, and stores an attribute outside its state dict."""

    def __init__(self, **options):
        super().__init__()
        self.save_hyperparameters()
        self.offset = 0

    def configure_model(self):
        self.model = GainNet(self.hparams.get("gain", 1))

    def on_save_checkpoint(self, checkpoint):
        self.configure_model()
        checkpoint.update(offset=0.5, state_dict=self.state_dict())

    def on_load_checkpoint(self, checkpoint):
        self.offset = checkpoint["offset"]

    def forward(self, images):
        return self.model(images + self.offset)


class ConfigLightningNet(lightning.LightningModule):
    def __init__(self, config=None):
        super().__init__()
        self.save_hyperparameters(config)
        self.model = GainNet(self.hparams.get("gain", 1))

    def forward(self, images):
        return self.model(images)


def save_module(module, directory):
    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=directory)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(directory / "last.ckpt")
    return directory / "last.ckpt"


def compute_logits(model, checkpoint, **args):
    return load_model(ModelSpec(model, checkpoint, size=16, mean=0, std=1, args=args), IMAGES).classifier(IMAGES)


@pytest.mark.parametrize(
    "create_module",
    [
        lambda: LightningNet(gain=-2, classes=3, data=Path("photos")),
        lambda: KeywordLightningNet(gain=-2),
        lambda: ConfigLightningNet({"gain": -2}),
    ],
)
def test_lightning_checkpoint_gives_the_model_of_load_from_checkpoint(tmp_path, create_module):
    module = create_module()
    path = save_module(module, tmp_path)
    expected = type(module).load_from_checkpoint(path, weights_only=False)(IMAGES)
    torch.testing.assert_close(compute_logits(f"{__name__}:{type(module).__name__}", path), expected)


def test_hyperparameters_reach_an_inner_network_and_yield_to_args(tmp_path):
    path = save_module(module := LightningNet(gain=-2), tmp_path)
    torch.testing.assert_close(compute_logits(f"{__name__}:GainNet", path), module(IMAGES))
    torch.testing.assert_close(compute_logits(f"{__name__}:GainNet", path, gain=1), tiny.Net(3)(IMAGES))


class OptimizerLightningNet(LightningNet):
    def __init__(self, gain=1, optimizer=torch.optim.Adam):
        super().__init__(gain=gain)
        self.save_hyperparameters()


def test_hyperparameter_class_is_accepted_only_if_it_is_the_default(tmp_path):
    name, module = f"{__name__}:OptimizerLightningNet", OptimizerLightningNet(gain=-2)
    torch.testing.assert_close(compute_logits(name, save_module(module, tmp_path)), module(IMAGES))
    with pytest.raises(InputError, match="hyperparameters optimizer as objects"):
        compute_logits(name, save_module(OptimizerLightningNet(optimizer=torch.optim.SGD), tmp_path))


def test_hyperparameter_object_is_rejected_until_args_replace_it(tmp_path):
    content = torch.load(path := save_module(module := LightningNet(), tmp_path))
    content["hyper_parameters"]["data"] = [Namespace(creator=FileCreator(tmp_path / "ran"))]
    torch.save(content, path)
    with pytest.raises(InputError, match="hyperparameters data as objects.*Set them in `args`"):
        compute_logits(f"{__name__}:LightningNet", path)
    torch.testing.assert_close(compute_logits(f"{__name__}:LightningNet", path, data=None), module(IMAGES))
    assert not (tmp_path / "ran").exists()
