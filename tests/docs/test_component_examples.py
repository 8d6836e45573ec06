"""The components that the manual shows work as it says."""

import runpy
import shlex
import sys
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from cli_utils import read_pixels, read_rows, write_config
from core_utils import create_classifier, create_random_images, transform_images
from docs_utils import DOCS, find_code_blocks
from refinement_utils import (
    GOAL,
    IMAGES,
    assert_close_rows,
    compute_refined_gradient,
    get_classifier,
    refine_classifier,
)

import dpo_lightning as dpo
from dpo_lightning.acceleration import GraphCompiler, accelerate


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_example_class(name):
    """Save the code block that defines the class `name` as my_module.py, and return that class."""
    (block,) = (
        block for block in find_code_blocks(DOCS / "write-a-component.md", "python") if f"class {name}(" in block
    )
    Path("my_module.py").write_text(block, encoding="utf-8")
    return runpy.run_path("my_module.py")[name]


def assert_loss_increases(model, pixels, adversarial, goal):
    assert (
        goal.compute_cross_entropy(model(adversarial / 255)) > goal.compute_cross_entropy(model(pixels / 255))
    ).all()


@pytest.mark.parametrize("name", ["Blur", "Tint"])
def test_example_transform_increases_loss(name):
    transform = load_example_class(name)()
    assert not torch.equal(transform_images(transform, create_random_images(20)), create_random_images(20))
    (pixels, labels), model = tiny.create_images(2), create_classifier()
    compiler = GraphCompiler(2, "eager") if transform.is_batched else None
    images = dpo.Attack(transform, steps=2, copies=3)(model, pixels, dpo.Goal(labels), compiler=compiler).images
    assert transform.is_batched == (name == "Tint") == bool(compiler and compiler.graph_count)
    assert_loss_increases(model, pixels, images, dpo.Goal(labels))


@pytest.mark.parametrize(
    ("option", "name"), [("update_rule", "Smoothed"), ("loss", "CenteredLogit"), ("refinements", "SoftRelu")]
)
def test_example_component_compiles_and_increases_loss(option, name):
    component = load_example_class(name)()
    attack = dpo.Attack(steps=2, **{option: [component] if option == "refinements" else component})
    (pixels, labels), compiler = tiny.create_images(2), GraphCompiler(2, "eager")
    model = torch.nn.Sequential(torch.nn.ReLU(), tiny.Net()).requires_grad_(False)
    images = attack(model, pixels, dpo.Goal(labels), compiler=compiler).images
    assert (compiler.error, compiler.graph_count) == (None, 1)
    assert_loss_increases(model, pixels, images, dpo.Goal(labels))


def test_example_feature_loss_moves_features_further_than_its_random_start():
    model, loss = get_classifier("timm_basic"), load_example_class("FeatureDistance")()
    clean = model.network.forward_intermediates(IMAGES * 4 - 2, indices=[2], intermediates_only=True)[0]

    def measure_distance(step_size):
        images = dpo.Attack(loss=loss, steps=3, step_size=step_size, random_start=True)(model, IMAGES, GOAL).images
        features = model.network.forward_intermediates(images / 255 * 4 - 2, indices=[2], intermediates_only=True)[0]
        return (features - clean).flatten(1).norm(dim=1)

    assert (measure_distance("0.5eps") > 2 * measure_distance(1e-6)).all()


def test_example_pass_layer_changes_gradient_on_fast_path():
    model, cls = get_classifier("timm_basic"), load_example_class("ChannelNoise")
    fast, report = accelerate(refine_classifier(model, [cls()]), IMAGES[:2])
    assert ("fold_batch_norm" in report.rewrites, report.fallbacks) == (True, [])
    plain = compute_refined_gradient(model, []).values
    assert_close_rows(compute_refined_gradient(fast, [cls(0.0)]).values, plain)
    assert (compute_refined_gradient(fast, [cls()]).values - plain).norm() > 0.01 * plain.norm()


def test_predict_with_example_transform_or_combination_in_working_directory_runs(cli, tmp_path):
    load_example_class("Blur")
    Path("mix.yaml").write_text(find_code_blocks(DOCS / "components.md", "yaml")[0])
    config = write_config(tmp_path)
    assert "Blur(radius=3)" in cli("predict", config, "--model.transform=my_module.Blur", "--model.transform.radius=3")
    assert "OneOf(BSR(blocks=3, degrees=24.0, geometry=strips), Noise(" in cli("predict", config, "--config=mix.yaml")


def test_example_attack_adds_stored_perturbation_in_predict_and_benchmark(cli, tmp_path, monkeypatch):
    load_example_class("StoredPerturbation")
    Path("my_module.py").rename("universal.py")
    monkeypatch.delitem(sys.modules, "universal", raising=False)
    levels = torch.randint(-20, 21, (3, tiny.SIZE, tiny.SIZE), generator=torch.Generator().manual_seed(0))
    torch.save(levels / 255, "delta.pt")
    config = yaml.safe_load(Path(write_config(tmp_path, 4).removeprefix("--config=")).read_text())
    Path("tiny.yaml").write_text(yaml.safe_dump(config | {"model": {"surrogate": tiny.create_spec(0)}}))
    (commands,) = find_code_blocks(DOCS / "write-a-component.md", "sh")
    for line in commands.splitlines():
        cli(*shlex.split(line)[1:], "--config=tiny.yaml")
    del sys.modules["universal"]

    clean, adversarial = read_pixels("runs/universal/clean"), read_pixels("runs/universal/images")
    assert len(adversarial) == 4
    for name, pixels in adversarial.items():
        assert (pixels == (clean[name] + levels.clamp(-16, 16).permute(1, 2, 0).numpy()).clip(0, 255)).all()
    rows = read_rows("runs/both/tables/net0.csv")
    assert {row["attack"]: float(row["gradients"]) for row in rows} == {"MI-FGSM": 10, "Universal": 0}
