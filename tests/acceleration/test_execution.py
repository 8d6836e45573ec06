"""The execution path of a command, and its record in the summary."""

from functools import partial

import numpy as np
import pytest
import tiny
import torch
from cli_utils import create_run_inputs, read_pixels
from core_utils import PerCopyTransform, create_ids
from hypothesis import given
from hypothesis import strategies as st

import dpo_lightning as dpo
from dpo_lightning.acceleration import GraphCompiler
from dpo_lightning.acceleration.precision import resolve_precision
from dpo_lightning.core.chunking import Chunker
from dpo_lightning.engine.surrogate import COMPILE_MIN_GRADIENTS, PlannedWork, Surrogate, get_batch_size

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that the engine compiles. The backend runs them as they are."""
    recorded = []
    compiler = partial(GraphCompiler, backend=lambda graph, inputs: recorded.append(graph) or graph)
    monkeypatch.setattr("dpo_lightning.engine.surrogate.GraphCompiler", compiler)
    return recorded


def test_predict_compiled_matches_eager_and_both_report_their_path(tmp_path, graphs):
    runs = [
        dpo.predict(*create_run_inputs(tmp_path, 7, compile=option), output=tmp_path / str(option))
        for option in (True, "auto")
    ]
    compiled, eager = (np.stack(list(read_pixels(run.path / "images").values())) for run in runs)
    assert (compiled != eager).mean() < 0.005
    assert len(graphs) == 1
    assert "Execution: compiled, in float32 (compile is true)." in str(runs[0])
    assert "Execution: eager, in float32 (compile=auto compiles only on a CUDA device)." in str(runs[1])
    repeated = dpo.predict(*create_run_inputs(tmp_path, 7), output=runs[0].path)
    assert repeated.summary["execution"] == runs[0].summary["execution"]


@pytest.mark.parametrize(("search", "graph_count"), [("race", 1), ("joint", 2)])
def test_optimize_compiles_once_for_all_candidates(tmp_path, graphs, search, graph_count, monkeypatch):
    """A joint search has one graph with a value for each row, and its closing comparison one with scalars."""
    monkeypatch.setattr("dpo_lightning.engine.surrogate.create_chunker", lambda *_: Chunker(2))
    inputs = create_run_inputs(tmp_path, 8, transform=dpo.BSR(), steps=1, compile=True)
    run = dpo.optimize(*inputs, search=search, space={"blocks": [1, 3], "degrees": [20, 60]}, output=tmp_path / "run")
    assert len(run.summary["search"]["trials"]) >= 3
    assert (len(graphs), run.summary["execution"]["path"]) == (graph_count, "compiled")


def test_predict_without_compiler_runs_eagerly_and_records_reason(tmp_path, monkeypatch):
    def raise_error(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr("dpo_lightning.engine.surrogate.GraphCompiler", partial(GraphCompiler, backend=raise_error))
    execution = dpo.predict(*create_run_inputs(tmp_path, 4, compile=True), output=tmp_path / "run").summary["execution"]
    assert execution["path"] == "eager"
    assert "No working C++ compiler" in execution["reason"]


@pytest.mark.parametrize(
    ("transform", "gradient_count", "expected"),
    [
        (dpo.BSR(), COMPILE_MIN_GRADIENTS, True),
        (dpo.BSR(), COMPILE_MIN_GRADIENTS - 1, False),
        (PerCopyTransform(), 10**9, False),
    ],
)
def test_compile_auto_on_a_gpu_needs_enough_batched_work(transform, gradient_count, expected):
    surrogate = Surrogate([dpo.ModelSpec(**tiny.create_spec(0))], tiny.create_images(2)[0] / 255, "float32", "auto")
    surrogate.device = CUDA
    assert surrogate._decide_compilation(PlannedWork([dpo.Attack(transform)], gradient_count))[0] == expected


class OverflowsOnBrightImages(tiny.Net):
    def forward(self, images):
        gain = torch.where(images.mean((1, 2, 3), keepdim=True) > 1, 3e4, 1.0).to(images.dtype)
        return super().forward(images * gain * 10 / gain / 10)


def test_image_that_overflows_in_float16_is_attacked_again_in_float32():
    (pixels, labels), attack = tiny.create_images(3), dpo.Attack(steps=2)
    pixels[2] += 90
    spec, outputs = dpo.ModelSpec(OverflowsOnBrightImages(), size=tiny.SIZE, mean=0.5, std=0.25), {}
    for precision in ("float16", "float32"):
        prepared = Surrogate([spec], pixels[:2] / 255, precision, False).prepare(PlannedWork([attack]), attack)
        assert prepared.describe_execution()["precision"] == precision
        outputs[precision] = prepared.run_attack(attack, pixels, dpo.Goal(labels), create_ids(3))
    assert outputs["float16"].gradients.tolist() == [2, 2, 4]
    assert outputs["float16"].bad_steps.tolist() == [0, 0, 0]
    assert torch.equal(outputs["float16"].images[2], outputs["float32"].images[2])


@given(st.integers(1, 640), st.integers(1, 5000))
def test_gpu_batch_fills_one_chunk_with_little_padding(copy_count, image_count):
    size = get_batch_size(dpo.Attack(copies=copy_count), 640, CUDA, image_count)
    batch_count = -(-image_count // size)
    assert size * copy_count <= 640
    assert batch_count == -(-image_count // (640 // copy_count))
    assert batch_count * size - image_count < batch_count


@pytest.mark.parametrize(("capability", "expected"), [((6, 1), "float32"), ((7, 0), "float16"), ((9, 0), "float16")])
def test_resolve_precision_uses_float16_on_tensor_cores(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert [resolve_precision(option, CUDA) for option in ("auto", "bfloat16")] == [expected, "bfloat16"]


class FixedPerturbation(dpo.BaseAttack):
    def perturb(self, model, images, goal):
        return images + self.budget

    def count_gradients(self, member_count):
        return 0


@pytest.mark.parametrize(
    ("option", "attack", "device", "expected"),
    [
        (None, dpo.Attack(), CUDA, "float16"),
        (None, dpo.Attack(loss=dpo.FIA(layer="conv")), CUDA, "float32"),
        (None, FixedPerturbation(), CUDA, "float32"),
        (None, dpo.Attack(), CPU, "float32"),
        ("auto", dpo.Attack(loss=dpo.FIA(layer="conv")), CUDA, "float16"),
        ("auto", dpo.Attack(), CPU, "bfloat16"),
        ("float32", dpo.Attack(), CUDA, "float32"),
    ],
)
def test_select_precision_defaults_to_float16_only_where_it_is_validated(option, attack, device, expected, monkeypatch):
    surrogate = Surrogate([dpo.ModelSpec(**tiny.create_spec(0))], tiny.create_images(2)[0] / 255, option, False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    surrogate.device = device
    assert surrogate.select_precision([attack]) == expected


def test_prepare_uses_the_precision_of_the_planned_work():
    surrogate = Surrogate([dpo.ModelSpec(**tiny.create_spec(0))], tiny.create_images(2)[0] / 255, None, False)
    for precision in ("float16", "float32"):
        prepared = surrogate.prepare(PlannedWork([dpo.Attack()], precision=precision), dpo.Attack())
        assert prepared.describe_execution()["precision"] == precision
