"""A batch whose images have their own parameter values, against one attack for each image."""

from dataclasses import dataclass

import pytest
import torch
from timm.models.resnet import BasicBlock, ResNet
from torch import nn

import dpo_lightning as dpo
from dpo_lightning.acceleration import accelerate
from dpo_lightning.core.chunking import Chunker
from dpo_lightning.core.ensemble import Ensemble
from dpo_lightning.core.forward import copy_module
from dpo_lightning.core.parameters import list_parameters
from dpo_lightning.core.pool import MemoryPool
from dpo_lightning.core.step import take_step
from dpo_lightning.core.variants import get_batch_key, merge_attacks
from dpo_lightning.models.classifier import Classifier
from dpo_lightning.tuning.space import apply_point, create_axis

IDS = ["a", "b", "c"]
PIXELS = torch.randint(256, (3, 3, 64, 64), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
GOAL, POOL = dpo.Goal(torch.tensor([0, 1, 2])), MemoryPool(IDS, PIXELS)
KINDS = [dpo.Affine, dpo.Noise, dpo.Translation, dpo.Rotation, dpo.Resize, dpo.Zoom, dpo.DIM, dpo.TIM, dpo.SSIM]
KINDS += [dpo.ColorJitter, dpo.S4ST, dpo.LumaGradient]
CASES = {kind.__name__: {"transform": kind()} for kind in KINDS} | {
    "DEM": {"transform": dpo.DEM(), "copies": 5, "loss": dpo.Margin()},
    "nested": {"transform": dpo.OneOf([dpo.Chain([dpo.DeCoWA(), dpo.Noise()]), dpo.BSR(), dpo.BSR(geometry="blocks")])},
    "refinements": {"refinements": [dpo.SGM(), dpo.CFM()], "loss": dpo.Margin(), "update_rule": dpo.Nesterov()},
    "boundaries": {"refinements": [dpo.FeatureDecay(), dpo.GradientBlur()], "transform": dpo.Affine()},
    "l2": {"norm": "l2", "epsilon": 1.0, "update_rule": dpo.PGN(samples=1)},
}


@pytest.fixture(scope="module")
def model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = ResNet(BasicBlock, (2, 2, 1, 1), 5, channels=(8, 8, 8, 8), zero_init_last=False)
    return network.eval().requires_grad_(False)


def list_row_parameters(attack, model):
    """Return the parameters that can differ within a batch, each with a value for each image."""
    parameters = {}
    for number, name in enumerate([*list_parameters(attack), "step_size", "decay"]):
        values = create_axis(attack, name).values
        values = [values[(number + index) % len(values)] for index in (0, len(values) // 2, -1)]
        if len({get_batch_key(apply_point(attack, {name: value}), model) for value in values}) == 1:
            parameters[name] = values
    return parameters


@pytest.mark.parametrize("name", CASES)
def test_merged_attack_matches_each_variant_alone(model, name):
    base = dpo.Attack(**{"steps": 2, "copies": 2} | CASES[name])
    parameters = list_row_parameters(base, model)
    assert name in ("nested", "l2", "boundaries") or set(parameters) == {*list_parameters(base), "step_size", "decay"}
    variants = {key: apply_point(base, {k: v[row] for k, v in parameters.items()}) for row, key in enumerate(IDS)}
    actual = merge_attacks(variants)(model, PIXELS, GOAL, IDS, pool=POOL, chunker=Chunker(5))
    for row, (image_id, attack) in enumerate(variants.items()):
        expected = attack(model, PIXELS[row : row + 1], GOAL[torch.tensor([row])], [image_id], pool=POOL)
        assert (actual.images[row] == expected.images[0]).float().mean() > 0.995
        assert actual.gradients[row] == expected.gradients[0]


@dataclass(frozen=True)
class CustomNoise(dpo.Noise):
    def draw_batch(self, copies):
        return self.amplitude * copies.rng.uniform_noise(3, *copies.size)


@dataclass(frozen=True)
class ExtendedNoise(CustomNoise):
    offset: float = 0.0
    ranges = {**dpo.Noise.ranges, "offset": dpo.Range(0.0, 1.0, 0.5, tensor="row")}


def test_row_parameter_of_a_subclass_shares_a_batch_only_if_it_declares_the_range(model):
    assert set(list_row_parameters(dpo.Attack(ExtendedNoise()), model)) >= {"offset"}
    assert "amplitude" not in list_row_parameters(dpo.Attack(ExtendedNoise()), model)


@dataclass(frozen=True)
class CustomRule(dpo.Momentum):
    pass


@pytest.mark.parametrize(
    ("options", "name", "values"),
    [
        ({"transform": CustomNoise()}, "amplitude", (0.1, 0.2)),
        ({"transform": dpo.BSR()}, "blocks", (2, 3)),
        ({"transform": dpo.OneOf([dpo.Noise(), dpo.Zoom()])}, "share", (0.25, 0.5)),
        ({"update_rule": CustomRule()}, "decay", (0.5, 1.0)),
        ({"refinements": [dpo.SGM()], "loss": dpo.FIA()}, "SGM.gamma", (0.5, 1.0)),
        ({}, "copies", (1, 2)),
        ({}, "loss", ("cross_entropy", "logit")),
    ],
)
def test_batch_key_separates_values_that_rows_must_share(model, options, name, values):
    first, second = (get_batch_key(apply_point(dpo.Attack(**options), {name: value}), model) for value in values)
    assert first != second


def test_batch_key_separates_gamma_if_batch_is_not_first_dimension():
    class SequenceFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = nn.Linear(3, 3)

        def forward(self, images):
            tokens = images.flatten(2).permute(2, 0, 1)
            return (tokens + self.branch(tokens)).mean(0)

    attacks = [dpo.Attack(refinements=[dpo.SGM(gamma)]) for gamma in (0.3, 0.6)]
    refined = attacks[0].refine_model(SequenceFirst().eval(), PIXELS[:2] / 255)
    assert get_batch_key(attacks[0], refined) != get_batch_key(attacks[1], refined)


def test_merged_attack_steps_on_the_meta_device(model):
    """A meta tensor has no values, so reading one on the host raises. Shapes are static, as on a GPU."""
    transform = dpo.Chain([dpo.OneOf([dpo.Affine(), dpo.BSR()]), dpo.TIM()])
    base = dpo.Attack(transform, copies=2, **CASES["refinements"])
    attack = merge_attacks({key: apply_point(base, {"SGM.gamma": 0.3 * row}) for row, key in enumerate(IDS)})
    refined = copy_module(attack.refine_model(model, PIXELS / 255)).to("meta")
    inputs, state = attack.create_step(refined, PIXELS.to("meta"), GOAL, IDS, POOL)
    assert take_step(inputs, state).adversarial.shape == PIXELS.shape


def test_merged_attack_on_accelerated_ensemble_gives_each_member_its_own_gamma(model):
    refinements = [dpo.SGM(members=[0]), dpo.SGM(members=[1])]
    base = dpo.Attack(steps=2, refinements=refinements, ensemble="alternate")
    points = [{"SGM#1.gamma": 0.1 + 0.4 * row, "SGM#2.gamma": 1 - 0.4 * row} for row in range(3)]
    variants = {key: apply_point(base, point) for key, point in zip(IDS, points, strict=True)}
    classifier = Classifier(model, 64, (0, 0, 0), (1, 1, 1)).eval()
    members = [base.refine_member(classifier, PIXELS / 255, index) for index in range(2)]
    fast = Ensemble([accelerate(member, PIXELS / 255)[0] for member in members])
    actual = merge_attacks(variants)(fast, PIXELS, GOAL, IDS, pool=POOL, is_refined=True).images
    for row, attack in enumerate(variants.values()):
        expected = attack(Ensemble([classifier, classifier]), PIXELS, GOAL, IDS, pool=POOL).images
        assert (actual[row] == expected[row]).float().mean() > 0.995
