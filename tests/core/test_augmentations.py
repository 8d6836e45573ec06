"""ColorJitter, Affine, S4ST and PatchOut against torchvision, and against their procedures for one image."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from core_utils import (
    create_pool,
    create_random_images,
    draw_copies,
    follows_distribution,
    get_row,
    transform_images,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from torchvision.transforms import functional as vision

from dpo_lightning import S4ST, Affine, Chain, ColorJitter, InputError, LumaGradient, Noise, OneOf, PatchOut

SIZES, SEEDS = st.tuples(st.integers(8, 40), st.integers(8, 40)), st.integers(0, 1000)
ADJUSTMENTS = (vision.adjust_brightness, vision.adjust_contrast, vision.adjust_saturation)


def assert_matches_reference(transform, transform_one, size, seed):
    """Compare the output and the gradient with `transform_one(image, draw)`."""
    images = create_random_images(8, size, seed).requires_grad_()
    draws, weights = draw_copies(transform, 8, size, seed=seed), create_random_images(8, size, seed + 1)
    expected = torch.stack([transform_one(image, get_row(draws, i)) for i, image in enumerate(images)])
    actual = transform_images(transform, images, seed=seed)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(result, images, weights)[0] for result in (actual, expected)]
    # Where clipping makes two channels equal, the hue has only subgradients.
    assert ((gradients[0] - gradients[1]).abs() > 1e-3).float().mean() < 0.002


@given(SIZES, SEEDS)
def test_color_jitter_matches_torchvision(size, seed):
    def jitter_colors(image, changes):
        for adjust, change in zip(ADJUSTMENTS, changes.tolist(), strict=False):
            image = adjust(image, 1 + change)
        return vision.adjust_hue(image, float(changes[3]))

    assert_matches_reference(ColorJitter(0.5, 0.5, 0.5, 0.5), jitter_colors, size, seed)


def test_color_jitter_draws_are_uniform():
    draws = draw_copies(ColorJitter(0.2, 0.4, 0.6, 0.3), 2000)
    for values, bound in zip(draws.T, (0.2, 0.4, 0.6, 0.3), strict=True):
        assert follows_distribution(values, stats.uniform(-bound, 2 * bound))


@pytest.mark.parametrize("level", [0.0, 0.5, 1.0])
def test_color_jitter_on_a_gray_image_has_a_finite_gradient(level):
    images = torch.full((8, 3, 4, 4), level, requires_grad=True)
    assert torch.autograd.grad(transform_images(ColorJitter(), images).sum(), images)[0].abs().max() < 10


@pytest.mark.parametrize(
    ("padding", "mode"), [("zeros", "constant"), ("border", "edge"), ("reflection", "symmetric")], ids=str
)
@given(size=SIZES, seed=SEEDS)
def test_affine_matches_torchvision_on_a_padded_image(padding, mode, size, seed):
    transform, margin = Affine(1.5, 1.5, 0.2, 40, padding=padding), 60
    images, draws = create_random_images(3, size, seed), draw_copies(transform, 3, size, seed=seed)
    for index, actual in enumerate(transform_images(transform, images, seed=seed)):
        scale, angle, row_shift, column_shift, is_flipped, _ = (value.item() for value in get_row(draws, index))
        image = vision.hflip(images[index]) if is_flipped else images[index]
        padded = torch.from_numpy(np.pad(image.numpy(), [(0, 0), (margin, margin), (margin, margin)], mode))
        moved = vision.affine(
            padded, -angle, [column_shift, row_shift], scale, [0.0], vision.InterpolationMode.BILINEAR
        )
        torch.testing.assert_close(actual, vision.center_crop(moved, size), atol=1e-4, rtol=0)


@given(size=SIZES, seed=SEEDS)
def test_affine_stretch_matches_scipy(size, seed):
    transform = Affine(1, 1, 0, 0, 0, "border", stretch=2)
    images, draws = create_random_images(3, size, seed), draw_copies(transform, 3, size, seed=seed)
    for image, actual, stretch in zip(
        images, transform_images(transform, images, seed=seed), draws.stretch, strict=True
    ):
        matrix, center = np.array([1, 1 / stretch.item(), stretch.item()]), (np.array(image.shape) - 1) / 2
        expected = ndimage.affine_transform(
            image.numpy(), np.diag(matrix), center * (1 - matrix), order=1, mode="nearest"
        )
        torch.testing.assert_close(actual, torch.from_numpy(expected), atol=1e-4, rtol=0)


@given(SIZES, SEEDS, st.floats(0, 1))
def test_luma_gradient_keeps_the_channel_mean_and_scales_the_rest(size, seed, chroma):
    gradient = create_random_images(2, size, seed) - 0.5
    matrix = chroma * torch.eye(3) + (1 - chroma) / 3
    torch.testing.assert_close(LumaGradient(chroma).smooth(gradient), torch.einsum("ij,bjhw->bihw", matrix, gradient))


def test_affine_draws_follow_their_distributions():
    draws = draw_copies(Affine(2, 1.5, 0.25, 30, 0.2, stretch=1.6), 2000, (8, 16))
    assert follows_distribution(draws.scale, stats.loguniform(0.5, 1.5))
    assert follows_distribution(draws.stretch, stats.loguniform(1 / 1.6, 1.6))
    for values, bound in ((draws.angle, 30), (draws.row_shift, 2), (draws.column_shift, 4)):
        assert follows_distribution(values, stats.uniform(-bound, 2 * bound))
    assert draws.is_flipped.float().mean() == pytest.approx(0.2, abs=0.03)


def test_affine_with_an_unknown_padding_raises():
    with pytest.raises(InputError, match="padding must be zeros or border or reflection, not 'wrap'"):
        Affine(padding="wrap")


def rescale_block(block, scale, offsets):
    sides = block.shape[1:]
    if scale >= 1:
        crop = [max(1, round(side / scale)) for side in sides]
        corner = [int(offset * (side - size + 1)) for offset, side, size in zip(offsets, sides, crop, strict=True)]
        return vision.resized_crop(block, *corner, *crop, sides, antialias=True)
    height, width = (max(1, math.floor(side * scale)) for side in sides)
    top, left = int(offsets[0] * (sides[0] - height)), int(offsets[1] * (sides[1] - width))
    resized = vision.resize(block, [height, width], antialias=True)
    return F.pad(resized, (left, sides[1] - width - left, top, sides[0] - height - top))


def apply_s4st(image, draw):
    operation, amount = int(draw.operation), float(draw.amount)
    if operation == 4:
        image = vision.vflip(image) if amount < 0 else vision.hflip(image)
    elif operation >= 0:
        image = vision.adjust_hue(image, amount / 2) if operation == 3 else ADJUSTMENTS[operation](image, 1 + amount)
    result, (rows, columns) = torch.zeros_like(image), draw.edges.long().tolist()
    for i, j in itertools.product(range(3), repeat=2):
        region = (slice(None), slice(*rows[i : i + 2]), slice(*columns[j : j + 2]))
        if image[region].numel():
            result[region] = rescale_block(image[region], float(draw.scales[i, j]), draw.offsets[:, i, j].tolist())
    return result


@given(st.tuples(st.integers(40, 70), st.integers(40, 70)), SEEDS, st.floats(1, 2.5))
def test_s4st_matches_its_procedure_with_torchvision(size, seed, rate):
    assert_matches_reference(S4ST(rate, augmentation=0.9), apply_s4st, size, seed)


def test_s4st_draws_follow_the_authors_distributions():
    draws = draw_copies(S4ST(), 3000, (224, 224))
    lengths = draws.edges.diff()
    has_three_bands = lengths[:, :, 2] > 0
    assert has_three_bands.sum(1).unique().tolist() == [1]
    assert has_three_bands[:, 0].float().mean() == pytest.approx(0.5, abs=0.03)
    assert lengths[lengths > 0].min() == 30
    # The authors draw the cuts uniformly, and reject them until all bands have 30 pixels.
    cuts = np.sort(np.random.default_rng(0).uniform(30, 194, (5000, 2)))
    accepted = cuts[cuts[:, 1] - cuts[:, 0] >= 30].astype(int)
    assert (stats.ks_2samp(draws.edges[has_three_bands][:, 1:3], accepted).pvalue > 0.001).all()
    assert follows_distribution(draws.edges[~has_three_bands][:, 1] + 0.5, stats.uniform(30, 164))
    assert (draws.scales == 1).float().mean() == pytest.approx(0.1, abs=0.01)
    assert follows_distribution(draws.scales[draws.scales != 1], stats.uniform(1 / 1.9, 1.9 - 1 / 1.9))
    assert (draws.operation.bincount() / 3000).tolist() == pytest.approx([0.2] * 5, abs=0.03)


def test_patch_out_keeps_130_random_patches_and_restores_the_clean_image_elsewhere():
    pool, images = create_pool(3, (28, 42)), torch.full((300, 3, 28, 42), 2.0)
    result = transform_images(PatchOut(), images, pool=pool, image="p1")
    assert torch.equal(result, torch.where(result == 2, images, pool.get_image("p1") / 255))
    is_kept = F.avg_pool2d((result == 2).float().mean(1), (2, 3))
    assert is_kept.unique().tolist() == [0, 1]
    assert is_kept.sum((1, 2)).unique().tolist() == [130]
    assert (is_kept.mean(0) - 130 / 196).abs().max() < 0.12


def test_patch_out_after_another_transform_raises():
    with pytest.raises(InputError, match="must be the first member"):
        Chain([Noise(), OneOf([Noise(), PatchOut()])])
