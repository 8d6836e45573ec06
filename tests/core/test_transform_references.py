"""Each transform against its published procedure."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from core_utils import (
    EPSILON,
    bind_and_draw,
    create_copies,
    create_generator,
    create_ids,
    create_random_images,
    create_random_pixels,
    draw_copies,
    follows_distribution,
    get_row,
    transform_images,
)
from scipy.fft import dctn, idctn
from scipy.interpolate import RBFInterpolator
from scipy.ndimage import map_coordinates
from scipy.stats import chisquare, norm, uniform
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as vision

from dpo_lightning.core.component import BindContext
from dpo_lightning.core.pool import MemoryPool
from dpo_lightning.core.transforms import (
    BSR,
    DEM,
    DIM,
    OPS,
    SIA,
    SIM,
    SSIM,
    TIM,
    Admix,
    BlockShuffle,
    Chain,
    DeCoWA,
    Identity,
    Noise,
    OneOf,
    Resize,
    Rotation,
    Translation,
    Zoom,
)
from dpo_lightning.core.transforms.stm import STM
from dpo_lightning.exceptions import InputError

SIZE, FULL_SIZE = (15, 22), (224, 224)


def resize_image(image, size):
    return vision.resize(image, list(size), antialias=False)


def resize_and_pad_reference(image, window):
    canvas_size, (rows, columns), (top, left) = (field.long().tolist() for field in window)
    canvas = torch.zeros(3, *canvas_size)
    canvas[:, top : top + rows, left : left + columns] = resize_image(image, (rows, columns))
    return resize_image(canvas, image.shape[1:])


def assert_matches_reference(transform, reference, count=8, size=SIZE):
    """Compare each copy with `reference(image, draw)`."""
    images, draws = create_random_images(count, size), draw_copies(transform, count, size)
    expected = torch.stack([reference(image, get_row(draws, i)) for i, image in enumerate(images)])
    torch.testing.assert_close(transform_images(transform, images), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("transform", "values", "count"),
    [
        (Identity(), {}, 1),
        (Admix(), {"strength": 0.2}, 15),
        (SSIM(), {"rho": 0.5}, 20),
        (STM(), {"beta": 2}, 20),
        (BSR(), {"blocks": 2, "degrees": 24}, 20),
        (DIM(), {"rate": 1.1, "probability": 0.5}, 1),
        (TIM(), {"kernel": 15}, 1),
        (SIM(), {"scales": 5}, 5),
        (DEM(), {"rate": 1.66}, 5),
        (SIA(), {"blocks": 3}, 20),
        (DeCoWA(), {"spread": 2, "mesh": 3}, 20),
        (OPS(), {"beta": 2, "length": 4}, 901),
    ],
    ids=str,
)
def test_defaults_are_the_official_values(transform, values, count):
    assert (transform.get_values(), transform.copies) == (values, count)


@pytest.mark.parametrize(
    ("cls", "name", "grid"),
    [
        (Admix, "strength", [k / 100 for k in range(10, 51, 2)]),
        (SSIM, "rho", [0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]),
        (STM, "beta", [1.2, 1.6, 2.0, 2.4, 2.8, 3.2, 3.6, 4.0]),
        (BSR, "blocks", range(1, 10)),
        (BSR, "degrees", range(20, 161, 20)),
        (Translation, "pixels", range(20, 221, 40)),
        (BlockShuffle, "blocks", range(2, 11)),
        (Rotation, "degrees", range(10, 161, 30)),
        (Noise, "amplitude", [k / 100 for k in range(2, 51, 2)]),
        (Resize, "scale", [k / 10 for k in range(1, 10)]),
    ],
)
def test_ranges_are_the_papers_grids(cls, name, grid):
    assert cls.ranges[name].grid == tuple(grid)
    assert cls.ranges[name].stronger == ("lower" if cls is Resize else "higher")


def test_translation_rolls_by_uniform_shifts():
    shifts = draw_copies(Translation(20), 1000, SIZE)
    assert chisquare(np.bincount(shifts.ravel(), minlength=21)).pvalue > 0.001
    assert shifts.max() == 20
    assert_matches_reference(Translation(20), lambda image, shift: image.roll(shift.tolist(), (1, 2)))


def test_rotation_matches_torchvision_at_uniform_angles():
    assert follows_distribution(draw_copies(Rotation(160), 1000, SIZE), uniform(0, 160))
    assert_matches_reference(
        Rotation(160), lambda image, angle: vision.rotate(image, float(angle), InterpolationMode.BILINEAR)
    )


def test_noise_is_uniform_and_not_clipped():
    assert follows_distribution(transform_images(Noise(0.3), torch.ones(4, 3, *SIZE)), uniform(0.7, 0.6))


def test_resize_and_zoom_match_torchvision_with_uniform_windows():
    def crop_window(image, window):
        return vision.resized_crop(
            image, *window.corner.long().tolist(), *window.size.long().tolist(), SIZE, antialias=False
        )

    _, sizes, corners = draw_copies(Resize(0.3), 1000, FULL_SIZE)
    assert follows_distribution(sizes[:, 0] / 224, uniform(0.3, 0.7))
    jitter = torch.rand(corners.shape, generator=create_generator(0))
    assert follows_distribution((corners + jitter) / (225 - sizes), uniform(0, 1))
    assert_matches_reference(Resize(0.1), resize_and_pad_reference)
    assert_matches_reference(Zoom(0.1), crop_window)


def test_dim_enlarges_pads_and_resizes_with_its_probability():
    windows = draw_copies(DIM(probability=0.7), 1000, FULL_SIZE)
    is_applied = windows.canvas[:, 0] > 224
    assert is_applied.float().mean() == pytest.approx(0.7, abs=0.05)
    canvas, sizes, corners = get_row(windows, is_applied)
    assert canvas.unique().tolist() == [246]
    assert torch.equal(sizes[:, 0], sizes[:, 1])
    assert sizes.unique().tolist() == list(range(224, 246))
    jitter = torch.rand(corners.shape, generator=create_generator(0))
    assert follows_distribution((corners + jitter) / (246 - sizes), uniform(0, 1))
    assert_matches_reference(DIM(2.1), resize_and_pad_reference)
    assert torch.equal(transform_images(DIM(probability=0), create_random_images(3)), create_random_images(3))


@pytest.mark.parametrize(("rate", "size"), [(1.137, FULL_SIZE), (2.1, SIZE)])
def test_dim_with_nearest_interpolation_matches_torch(rate, size):
    def resize_nearest(image, window):
        canvas, (height, width), (top, left) = (field.long().tolist() for field in window)
        padded = image.new_zeros(1, 3, *canvas)
        padded[..., top : top + height, left : left + width] = F.interpolate(image[None], (height, width))
        return F.interpolate(padded, size)[0]

    assert_matches_reference(DIM(rate, 1, "nearest"), resize_nearest, 20, size)
    assert DIM().with_values({"interpolation": "nearest"}).get_init_args()["interpolation"] == "nearest"
    assert DIM().get_init_args() == {"rate": 1.1, "probability": 0.5}


def test_dem_cycles_through_five_rates():
    rates = draw_copies(DEM(), 10, FULL_SIZE).canvas[:, 0] / 224
    assert rates.tolist() == pytest.approx([1.14, 1.27, 1.40, 1.53, 1.66] * 2, abs=0.011)
    assert_matches_reference(DEM(), resize_and_pad_reference, 5)


def test_tim_keeps_the_input_and_rejects_an_even_kernel():
    assert torch.equal(transform_images(TIM(), create_random_images(2)), create_random_images(2))
    with pytest.raises(InputError, match="must be odd"):
        TIM(4)


@pytest.mark.parametrize("step", [0, 3])
def test_sim_halves_each_copy(step):
    images = create_random_images(5)
    assert torch.equal(transform_images(SIM(), images, step=step), images / 2 ** torch.arange(5).view(5, 1, 1, 1))


def test_ssim_scales_the_dct_of_a_noisy_image():
    def scale_spectrum(image, draw):
        return torch.tensor(idctn(dctn((image + draw[0]).numpy(), axes=(1, 2)) * draw[1].numpy(), axes=(1, 2)))

    noise, factors = draw_copies(SSIM(0.7), 4, SIZE, epsilon=0.1)
    assert follows_distribution(noise, norm(0, 0.1))
    assert follows_distribution(factors, uniform(0.3, 1.4))
    assert abs(np.corrcoef(noise.ravel(), factors.ravel())[0, 1]) < 0.06
    assert_matches_reference(SSIM(0.7), scale_spectrum)


@pytest.mark.parametrize("mesh", [3, 4, 5])
def test_decowa_is_a_thin_plate_spline(mesh):
    def create_lattice(rows, columns):
        return np.stack(np.meshgrid(np.linspace(-1, 1, columns), np.linspace(-1, 1, rows)), -1)

    transform, images = DeCoWA(mesh=mesh), create_random_images(1, SIZE)
    draws, max_offset = draw_copies(transform, 200, SIZE), 2 / (mesh - 1)
    assert follows_distribution(draws, uniform(-max_offset, 2 * max_offset))
    controls, moved = create_lattice(mesh, mesh), create_lattice(mesh, mesh)
    moved[1:-1, 1:-1] += draws[0].numpy().reshape(mesh - 2, mesh - 2, 2)
    spline = RBFInterpolator(controls.reshape(-1, 2), moved.reshape(-1, 2), kernel="thin_plate_spline")
    x, y = spline(create_lattice(*SIZE).reshape(-1, 2)).T
    sources = [((y + 1) * SIZE[0] - 1) / 2, ((x + 1) * SIZE[1] - 1) / 2]
    expected = [map_coordinates(plane, sources, order=1, mode="grid-constant").reshape(SIZE) for plane in images[0]]
    np.testing.assert_allclose(transform_images(transform, images)[0], expected, atol=1e-4)


def test_admix_has_three_partners_at_five_scales():
    pixels = create_random_pixels(40)
    pool, image = MemoryPool(create_ids(40), pixels), create_random_images(1)
    results = transform_images(Admix(0.3), image.expand(15, -1, -1, -1), pool=pool, step=2).unflatten(0, (3, 5))
    partners = set()
    for scaled in results:
        partner = int((image + 0.3 * pixels / 255 - scaled[0]).abs().sum((1, 2, 3)).argmin())
        torch.testing.assert_close(scaled, torch.cat([(image + 0.3 * pixels[partner] / 255) / 2**i for i in range(5)]))
        partners.add(partner)
    assert len(partners) == 3


def list_admix_partners(image_index, order):
    """Each image of the pool is one pixel, whose value is its index."""
    pixels = torch.arange(len(order), dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 1, 1)
    pool = MemoryPool([f"p{i}" for i in order], pixels[order])
    mixed = transform_images(Admix(1), torch.zeros(1500, 3, 1, 1), image=f"p{image_index}", pool=pool)
    return (mixed[::5, 0].flatten() * 255).round().long().tolist()


@pytest.mark.parametrize("image_index", range(4))
def test_admix_draws_uniformly_from_other_images_in_any_order(image_index):
    counts = Counter(list_admix_partners(image_index, [0, 1, 2, 3]))
    assert set(counts) == set(range(4)) - {image_index}
    assert min(counts.values()) > 70
    assert list_admix_partners(image_index, [2, 0, 3, 1]) == list_admix_partners(image_index, [0, 1, 2, 3])


def test_admix_on_a_large_data_set_uses_one_subset_and_never_the_image_itself(monkeypatch):
    monkeypatch.setattr("dpo_lightning.core.pool.MAX_RESIDENT_BYTES", 3 * 3)
    partners = [set(list_admix_partners(i, list(range(6)))) for i in range(6)]
    subset = set.union(*partners)
    assert len(subset) == 3
    assert partners == [subset - {i} for i in range(6)]


@pytest.mark.parametrize("transform", [Admix(), Chain([Noise(), Admix()]), OneOf([Noise(), Admix()])], ids=str)
def test_admix_rejects_a_single_image(transform):
    with pytest.raises(InputError, match="there is only one"):
        transform.prepare(MemoryPool(["p0"], create_random_pixels(1)))


@pytest.mark.parametrize(("count", "noise_count", "chain_count"), [(21, 4, 5), (901, 30, 30)])
def test_ops_pairs_noises_with_chains(count, noise_count, chain_count):
    images, draws = create_random_images(count, (4, 4)), draw_copies(OPS(), count, (4, 4))
    assert torch.equal(transform_images(OPS(), images)[0], images[0])
    assert list(Counter(draws.noise_indices[1:].tolist()).values()) == [chain_count] * noise_count
    assert len(draws.noise[1:].unique(dim=0)) == noise_count


def test_ops_chains_have_two_to_four_equally_likely_operators():
    operators = torch.stack([stage.operators for stage in draw_copies(OPS(), 3001, (4, 4)).stages])[:, 1:]
    assert chisquare(np.bincount(operators[:2].ravel(), minlength=31)).pvalue > 0.001
    assert (operators > 0).float().mean(1).tolist() == pytest.approx(np.array([1, 1, 2 / 3, 1 / 3]) * 30 / 31, abs=0.03)


def test_ops_keeps_one_set_of_180_noises_across_steps():
    noises = torch.cat([draw_copies(OPS(length=1), 101, step=step).noise[1::10] for step in range(40)]).unique(dim=0)
    assert 140 < len(noises) <= 180
    radii = Counter((noises.abs().amax((1, 2, 3)) / (2 * EPSILON) * 20).round().div(20).tolist())
    assert set(radii) == {0.25, 0.5, 0.75, 1, 1.25, 1.5}
    assert max(radii.values()) <= 30


@pytest.mark.parametrize("size", [(21, 21), (15, 21)])
def test_ops_adds_noise_and_applies_its_31_operators_in_order(size):
    def apply_operator(image, operator, shifts, window):
        if operator >= 21:
            assert window.canvas.tolist() == [side * (11 + 2 * (operator - 21)) // 10 for side in size]
            return resize_and_pad_reference(image, window)
        rolled = [image.roll(int(shifts[axis]), axis + 1) for axis in (0, 1)]
        rotated = [vision.rotate(image, angle) for angle in (5, -5, 15, -15, 45, -45, 90, -90, 180)]
        return [image, image.flip(1), image.flip(2), *rolled, *rotated, *(image / k for k in range(2, 9))][operator]

    images, draws = create_random_images(120, size), draw_copies(OPS(length=3), 120, size)
    assert len(torch.cat([stage.operators for stage in draws.stages]).unique()) == 31
    for i, actual in enumerate(transform_images(OPS(length=3), images)):
        expected = images[i] + draws.noise[i]
        for stage in draws.stages:
            expected = apply_operator(expected, int(stage.operators[i]), stage.shifts[i], get_row(stage.window, i))
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def test_chain_applies_its_members_in_order_with_independent_draws():
    images, chain = create_random_images(3), Chain([Noise(), Rotation(), Noise()])
    first, angles, second = draw_copies(chain, 3).members
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.08
    assert torch.equal(transform_images(chain, images), Rotation().apply_batch(images + first, angles) + second)


def test_chain_combines_its_members_group_passes_and_smoothing():
    chain, field = Chain([DEM(), TIM(5), SIM(7), DeCoWA(), TIM(3)]), create_random_images(1)
    assert (chain.group, chain.passes, chain.copies, Chain([DEM(), SIM(7)]).copies) == (5, 2, 20, 10)
    assert torch.equal(chain.smooth(field), TIM(3).smooth(TIM(5).smooth(field)))


@pytest.mark.parametrize("is_nested", [False, True])
def test_chain_refines_a_member_through_the_later_members(is_nested):
    def compute_loss(results, rows=None):
        return F.avg_pool2d(results, 4)[:, :, 0].sum()

    def get_offsets(draws):
        return draws.members[1].members[0] if is_nested else draws.members[1]

    warp = OneOf([DeCoWA(step=0.01), Noise()]) if is_nested else DeCoWA(step=0.01)
    images, copies = create_random_images(8), create_copies(8)
    chain = Chain([Noise(), warp, Rotation()]).bind(BindContext(copies.size, copies.host.pool))
    draws = chain.draw_batch(copies)
    actual, offsets = get_offsets(chain.refine(images, draws, compute_loss)), get_offsets(draws).requires_grad_()
    (gradient,) = torch.autograd.grad(compute_loss(chain.apply_batch(images, draws)), offsets)
    assert gradient.abs().min() > 0
    torch.testing.assert_close(actual, offsets - 0.01 * gradient)


@pytest.mark.parametrize(("share", "expected"), [(None, [1 / 3] * 3), (0.8, [0.8, 0.1, 0.1]), (0.0, [0, 0.5, 0.5])])
def test_one_of_applies_member_selected_by_its_share(share, expected):
    transform, images = OneOf([Noise(), Rotation(), Identity()], share), create_random_images(600)
    choices, copies = draw_copies(transform, 600).choices, create_copies(600)
    assert np.bincount(choices) / 600 == pytest.approx(expected, abs=0.06)
    for i, member in enumerate(transform.members):
        apply_batch, draws = bind_and_draw(member, copies.for_member(i))
        torch.testing.assert_close(
            transform_images(transform, images)[choices == i], apply_batch(images, draws)[choices == i]
        )


@pytest.mark.parametrize(
    ("cls", "members", "message"),
    [
        (Chain, [], "needs a list"),
        (Chain, [BSR], "needs a list"),
        (Chain, BSR(), "needs a list"),
        (OneOf, [BSR()], "two members or more"),
        (OneOf, [BSR(), DEM()], "Put it in a Chain"),
        (OneOf, [BSR(), Chain([Noise(), TIM()])], "Put it in a Chain"),
    ],
)
def test_combination_with_invalid_members_raises(cls, members, message):
    with pytest.raises(InputError, match=message):
        cls(members)
