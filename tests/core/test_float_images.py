"""An attack on floats between two 8-bit levels, on a model in training mode, and from a random start."""

import copy
from dataclasses import dataclass

import pytest
import torch
from core_utils import create_classifier, create_ids, create_random_images, create_resnet
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest
from tiny import create_images
from torch import nn

import dpo_lightning as dpo
from dpo_lightning.core.chunking import Chunker
from dpo_lightning.core.transforms import Identity

MODEL, (PIXELS, LABELS) = create_classifier(), create_images(3)
GOAL = dpo.Goal(LABELS)


class Brighten(dpo.BaseAttack):
    def perturb(self, model, images, goal):
        return images + 0.5 + 0 * model(images).sum()

    def count_gradients(self, member_count):
        return 0


every_attack = pytest.mark.parametrize("attack", [dpo.Attack(steps=2, step_size="eps"), Brighten()], ids=type)


@every_attack
@given(st.integers(1, 32), st.integers(0, 1000))
def test_pixels_are_the_farthest_levels_within_epsilon_of_the_floats(attack, levels, seed):
    images = create_random_images(3, seed=seed)
    result = attack.with_options(epsilon=f"{levels}/255")(MODEL, images, GOAL).images
    assert result.dtype == torch.uint8
    assert levels - 0.1 < (result - 255 * images.double()).abs().max() <= levels + 1e-4


@every_attack
@given(st.floats(0.04, 3), st.integers(0, 1000))
def test_pixels_are_within_the_l2_budget_of_the_floats(attack, epsilon, seed):
    images = create_random_images(3, seed=seed)
    result = attack.with_options(norm=dpo.L2(), epsilon=epsilon)(MODEL, images, GOAL).images
    lengths = (result.double() / 255 - images).flatten(1).norm(dim=1)
    assert 0.5 * epsilon < lengths.min() <= lengths.max() <= epsilon


@pytest.mark.parametrize("options", [{"epsilon": 0}, {"epsilon": 0.01, "norm": "l2"}])
def test_floats_without_an_8_bit_image_within_epsilon_raise(options):
    attack, images = dpo.Attack(steps=1, **options), create_random_images(3)
    with pytest.raises(dpo.InputError, match="No 8-bit image is within epsilon"):
        attack(MODEL, images, GOAL)
    assert attack(MODEL, (images * 255).round() / 255, GOAL).images.shape == images.shape


@every_attack
@pytest.mark.parametrize("training", [True, False])
def test_attack_runs_in_eval_mode_and_leaves_modes_and_buffers_unchanged(attack, training):
    observer = torch.ao.quantization.MinMaxObserver()
    model = nn.Sequential(observer, nn.Dropout(), create_resnet()).train(training)
    model[2].bn1.train(not training)
    before, modes = copy.deepcopy(model), [module.training for module in model.modules()]
    result = attack(model, PIXELS, GOAL).images
    assert [module.training for module in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(result, attack(before[2].eval(), PIXELS, GOAL).images)


def test_attack_restores_the_mode_after_an_error():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Linear(1, 1))
    running_mean = model[0].running_mean
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        dpo.Attack()(model, PIXELS, GOAL)
    assert model[0].training
    assert model[0].running_mean is running_mean


@pytest.mark.parametrize("update_rule", [dpo.Momentum(), dpo.GI(1, 1000)], ids=str)
def test_random_start_is_uniform_and_independent_of_the_batch(update_rule):
    attack = dpo.Attack(Identity(), 0.1, 1, step_size=1e-7, update_rule=update_rule, random_start=True)
    images, ids = torch.full((3, 3, 16, 16), 0.5), create_ids(3)
    result = attack.with_float_output()(MODEL, images, GOAL, ids).images
    assert kstest(result.flatten(), "uniform", (0.4, 0.2)).pvalue > 0.001
    assert (result[0] - result[1]).abs().mean() > 0.05
    torch.testing.assert_close(attack.with_float_output()(MODEL, images[2:], GOAL[2:], ids[2:]).images, result[2:])


def test_loss_reads_the_clean_features_once_and_matches_the_equation():
    @dataclass(frozen=True)
    class FeatureDistance(dpo.Loss):
        feature_layers = ("layer1",)

        def compute_reference(self, batch):
            references.append(batch.compute_features(batch.images)[0])
            return references[-1]

        def compute_loss(self, output, goal, reference):
            return (output.features[0] - reference).square().flatten(1).sum(1)

    model, references, clean = create_resnet(), [], PIXELS / 255
    attack = dpo.Attack(steps=3, loss=FeatureDistance(), random_start=True)
    result = attack(model, PIXELS, GOAL, chunker=Chunker(2))
    compute_features = nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool, model.layer1)
    assert (len(references), result.gradients.tolist(), result.bad_steps.sum()) == (1, [3] * 3, 0)
    torch.testing.assert_close(references[0], compute_features(clean))
    start = attack.with_options(step_size=1e-7)(model, PIXELS, GOAL).images
    before, after = ((compute_features(pixels / 255) - references[0]).norm() for pixels in (start, result.images))
    assert after > 1.5 * before
