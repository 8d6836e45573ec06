"""Our presets: their costs, their scaling with ε, and runs on small networks of their architectures."""

from dataclasses import replace

import pytest
import torch
from refinement_utils import GOAL, IDS, IMAGES, PIXELS, POOL, get_classifier

import dpo_lightning as dpo
from dpo_lightning.core.ensemble import Ensemble
from dpo_lightning.options.config_file import get_bundled_config_directory

PRESETS = {
    "quick_r50": (20, ["timm_bottleneck"]),
    "fast_r50": (50, ["timm_bottleneck"]),
    "strong_r50": (200, ["torchvision_basic"]),
    "targeted_r50": (200, ["timm_bottleneck"]),
    "quick_vit_s16": (20, ["timm_vit"]),
    "quick_r50_vit_s16": (20, ["timm_bottleneck", "timm_vit"]),
    "quick_swin_t": (20, ["timm_swin"]),
    "fast_swin_t": (50, ["timm_swin"]),
    "strong_swin_t": (200, ["timm_swin"]),
    "targeted_swin_t": (200, ["timm_swin"]),
    "mix": (50, ["timm_vit"]),
}


def load_attack(name, *overrides):
    return dpo.load_config(name, *overrides).model.attack


def test_every_preset_is_tested():
    names = {path.stem for path in get_bundled_config_directory().glob("*.yaml")}
    assert {name for name in names if name.startswith(("quick", "fast", "strong", "targeted", "mix"))} == set(PRESETS)


@pytest.mark.parametrize("name", PRESETS)
def test_preset_has_its_documented_cost(name):
    model = dpo.load_config(name).model
    assert (model.attack.count_gradients(len(model.specs)), len(model.specs)) == (
        PRESETS[name][0],
        len(PRESETS[name][1]),
    )


@pytest.mark.parametrize("name", PRESETS)
def test_preset_step_scales_with_epsilon(name):
    assert load_attack(name, {"model.epsilon": "4/255"}).alpha == pytest.approx(load_attack(name).alpha / 4)


@pytest.mark.parametrize("surrogate", ["r50", "swin_t"])
def test_quick_fast_and_strong_differ_only_in_steps(surrogate):
    quick, fast, strong = (
        dpo.load_config(f"{name}_{surrogate}", "--model.steps=7").model.get_config()
        for name in ("quick", "fast", "strong")
    )
    assert quick == fast == strong


def test_mix_keeps_its_released_step_size():
    assert load_attack("mix").alpha == pytest.approx(8 / 255)


@pytest.mark.parametrize("name", PRESETS)
def test_preset_increases_the_margin_within_epsilon(name):
    members = [get_classifier(member) for member in PRESETS[name][1]]
    model = members[0] if len(members) == 1 else Ensemble(members)
    goal = dpo.Goal(GOAL.labels, GOAL.labels + 1) if name.startswith("targeted") else GOAL
    output = replace(load_attack(name), steps=20)(model, PIXELS, goal, IDS, pool=POOL)
    assert (output.gradients.tolist(), output.bad_steps.tolist()) == ([20] * 3, [0] * 3)
    assert (output.images.int() - PIXELS.int()).abs().max() == 16
    # A network with random weights is not invariant to moving pixels, so the margin is tested without the transform.
    output = replace(load_attack(name), steps=20, transform=dpo.Noise(0.0))(model, PIXELS, goal, IDS, pool=POOL)
    with torch.no_grad():
        assert goal.compute_margin(model(output.images / 255)).sum() > goal.compute_margin(model(IMAGES)).sum()
