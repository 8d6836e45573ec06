"""FeatureDecay and GradientBlur against passes that are written out, and the layers that they select."""

import pytest
import timm
import torch
import torch.nn.functional as F
from refinement_utils import (
    GOAL,
    IDS,
    IMAGES,
    PIXELS,
    POOL,
    RESNETS,
    assert_close_rows,
    compute_refined_gradient,
    create_objective,
    get_classifier,
    refine_classifier,
)
from scipy import ndimage
from torch import nn

import dpo_lightning as dpo
from dpo_lightning.core.ensemble import Ensemble
from dpo_lightning.core.forward import OutputWrapper

PERTURBED = IMAGES + 0.06 * torch.randn(IMAGES.shape, generator=torch.Generator().manual_seed(1)).sign()


def run_stages(model, images, edit_stage):
    network = model.network
    x = F.max_pool2d(network.bn1(network.conv1((images - 0.5) / 0.25)).relu(), 3, 2, 1)
    for stage in range(1, 5):
        x = edit_stage(stage, getattr(network, f"layer{stage}")(x))
    return network.fc(x.mean((2, 3)))


def run_with_decay(model, images, clean, weight):
    stored = {}
    run_stages(model, clean, stored.setdefault)
    return run_stages(model, images, lambda stage, x: weight * x + (1 - weight) * stored[2] if stage == 2 else x)


def differentiate_loss(function):
    images = PERTURBED.clone().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(function(images), GOAL.labels, reduction="sum"), images)[0]


def compute_values(model, refinements, **options):
    return compute_refined_gradient(refine_classifier(model, refinements), refinements, PERTURBED, **options).values


@pytest.mark.parametrize("name", RESNETS)
@pytest.mark.parametrize("transform", [dpo.Affine(), dpo.Chain([dpo.Noise(), dpo.BSR()])], ids=["Affine", "Chain"])
def test_feature_decay_mixes_in_the_clean_image_under_the_same_transform(name, transform):
    model = get_classifier(name)
    objective = create_objective(model, [], transform=transform, copies=1)
    draws = objective.transform.draw_batch(objective.copies)
    clean = objective.transform.apply_batch(IMAGES, draws)

    def compute_expected(reference):
        return differentiate_loss(
            lambda images: run_with_decay(model, objective.transform.apply_batch(images, draws), reference, 0.3)
        )

    expected = compute_expected(clean)
    assert_close_rows(compute_values(model, [dpo.FeatureDecay(0.3, 0.5)], transform=transform, copies=1), expected)
    assert (compute_expected(IMAGES) - expected).norm() > 0.01 * expected.norm()


@pytest.mark.parametrize("members", [None, [0], [1]], ids=str)
def test_feature_decay_gives_each_ensemble_member_its_own_clean_features(members):
    models = [get_classifier("timm_basic"), get_classifier("timm_bottleneck")]
    weights = [0.3 if members is None or index in members else 1 for index in range(2)]
    expected = differentiate_loss(
        lambda images: sum(run_with_decay(m, images, IMAGES, w) for m, w in zip(models, weights, strict=True)) / 2
    )
    assert_close_rows(compute_values(Ensemble(models), [dpo.FeatureDecay(0.3, 0.5, members=members)]), expected)


@pytest.mark.parametrize("ensemble", ["mean", "alternate"])
def test_feature_decay_with_weight_one_is_the_plain_attack_at_the_same_cost(ensemble):
    model = Ensemble([get_classifier("timm_basic"), get_classifier("timm_vit")])
    plain, neutral, decayed = (
        dpo.Attack(dpo.Affine(), steps=4, copies=2, refinements=refinements, ensemble=ensemble)(
            model, PIXELS, GOAL, IDS, pool=POOL
        )
        for refinements in ([], [dpo.FeatureDecay(1.0)], [dpo.FeatureDecay(0.2)])
    )
    assert torch.equal(neutral.images, plain.images)
    assert not torch.equal(decayed.images, plain.images)
    assert torch.equal(decayed.gradients, plain.gradients)


@pytest.mark.parametrize("name", RESNETS)
@pytest.mark.parametrize("strength", [0.4, 1.0])
def test_gradient_blur_filters_the_gradient_before_each_downsampling(name, strength):
    def blur_gradient(gradient):
        blurred = gradient.numpy()
        for axis in (2, 3):
            blurred = ndimage.convolve1d(blurred, [0.25, 0.5, 0.25], axis, mode="constant")
        return strength * torch.from_numpy(blurred) + (1 - strength) * gradient

    def register_blur(stage, x):
        if stage < 3:  # At 32 pixels the fourth stage is 1×1, like the output of global pooling.
            x.register_hook(blur_gradient)
        return x

    model = get_classifier(name)
    expected = differentiate_loss(lambda images: run_stages(model, images, register_blur))
    assert_close_rows(compute_values(model, [dpo.GradientBlur(strength)]), expected)
    assert (expected - differentiate_loss(model)).norm() > 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("name", "refinement", "expected"),
    [
        ("resnet50", dpo.FeatureDecay(), ["layer2"]),
        ("resnet50", dpo.FeatureDecay(depth=0.2), ["layer1"]),
        ("resnet18", dpo.FeatureDecay(depth=1.0), ["layer4"]),
        ("vit_tiny_patch16_224", dpo.FeatureDecay(), ["blocks.4"]),
        ("resnet18", dpo.GradientBlur(), ["layer1", "layer2", "layer3"]),
        ("convnext_atto", dpo.GradientBlur(), [f"stages.{stage}.downsample.0" for stage in (1, 2, 3)]),
    ],
)
def test_refinement_selects_the_documented_layers(name, refinement, expected):
    refined = dpo.Attack(refinements=[refinement]).refine_model(timm.create_model(name), torch.zeros(1, 3, 224, 224))
    assert [name for name, layer in refined.named_modules() if isinstance(layer, OutputWrapper)] == expected


def test_network_without_a_matching_boundary_is_refused():
    with pytest.raises(dpo.InputError, match="GradientBlur needs a convolutional network"):
        refine_classifier(get_classifier("timm_vit"), [dpo.GradientBlur()])
    with pytest.raises(dpo.InputError, match="matches no layer"):
        refine_classifier(nn.Sequential(nn.Flatten(), nn.Linear(IMAGES[0].numel(), 5)), [dpo.FeatureDecay()])
