"""The contract that every transform meets."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
from core_utils import (
    BATCHED_TRANSFORMS,
    PerCopyTransform,
    add_stm_weights,
    bind_and_draw,
    create_classifier,
    create_copies,
    create_generator,
    create_ids,
    create_random_images,
    transform_images,
    with_grid_values,
)
from tiny import create_images

from dpo_lightning.core import transforms
from dpo_lightning.core.attack import Attack
from dpo_lightning.core.component import BindContext
from dpo_lightning.core.goal import Goal
from dpo_lightning.core.parameters import list_parameters
from dpo_lightning.core.pool import MemoryPool
from dpo_lightning.core.transforms import SIA, SIM, SSIM, Chain, Identity, Noise, OneOf, Rotation
from dpo_lightning.core.transforms.stm import STM
from dpo_lightning.exceptions import InputError
from dpo_lightning.tuning.space import apply_point


def list_transform_parameters(transform):
    return {name: item for name, item in list_parameters(Attack(transform)).items() if "CrossEntropy" not in name}


def with_value(transform, name, value):
    return apply_point(Attack(transform), {name: value}).transform


CASES = BATCHED_TRANSFORMS | {
    "user": PerCopyTransform(),
    "OneOf-user": OneOf([SIA(), Noise(), Chain([Rotation(), PerCopyTransform()])]),
}
PARAMETERS = [(case, name) for case, transform in CASES.items() for name in list_transform_parameters(transform)]
SIZE, COUNT = (13, 18), 8
every_transform = pytest.mark.parametrize("transform", CASES, indirect=True)
every_parameter = pytest.mark.parametrize(("transform", "name"), PARAMETERS, indirect=["transform"])


@pytest.fixture
def transform(request, tmp_path_factory):
    return add_stm_weights(CASES[request.param], tmp_path_factory)


def test_cases_cover_every_exported_transform():
    assert set(transforms.__all__) - set(CASES) == {"Transform", "ImageTransform", "BatchTransform", "Range"}


@every_transform
@pytest.mark.parametrize("size", [(16, 16), (17, 17), (13, 22), (21, 10)])
def test_transform_keeps_the_shape_and_does_not_modify_its_input(transform, size):
    images = create_random_images(COUNT, size)
    result = transform_images(transform, images)
    assert (result.shape, result.dtype) == (images.shape, images.dtype)
    assert result.isfinite().all()
    assert torch.equal(images, create_random_images(COUNT, size))


@every_transform
def test_transform_draws_depend_only_on_the_key(transform):
    images, state = create_random_images(COUNT, SIZE), torch.get_rng_state()
    first = transform_images(transform, images)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, transform_images(transform, images))
    for other in ({"seed": 1}, {"image": "p1"}, {"step": 1}):
        fixed = isinstance(transform, Identity) or (isinstance(transform, SIM) and "step" not in other)
        assert torch.equal(first, transform_images(transform, images, **other)) == fixed


@every_transform
def test_same_draws_give_the_same_output_twice(transform):
    images = create_random_images(COUNT, SIZE)
    apply_batch, draws = bind_and_draw(transform, create_copies(COUNT, SIZE))
    assert torch.equal(apply_batch(images, draws), apply_batch(images, draws))


@every_transform
def test_transform_is_independent_of_the_batch(transform):
    images, copies = create_random_images(COUNT, SIZE), create_copies(COUNT, SIZE)
    for rows in ([5], [7, 0, 2]):
        apply_batch, draws = bind_and_draw(transform, copies[torch.tensor(rows)])
        torch.testing.assert_close(
            apply_batch(images[rows], draws), transform_images(transform, images)[rows], atol=1e-4, rtol=0
        )


@every_transform
def test_draw_and_apply_give_the_batched_result(transform):
    images, draws = create_random_images(COUNT, SIZE), map(transform.draw, create_copies(COUNT, SIZE, step=2).unbind())
    assert torch.equal(transform.apply(images, list(draws)), transform_images(transform, images, step=2))


@pytest.mark.parametrize("transform", BATCHED_TRANSFORMS, indirect=True)
def test_static_shapes_and_padding_change_neither_output_nor_gradient(transform):
    images, copies = create_random_images(100, (9, 10)).requires_grad_(), create_copies(100, (9, 10))
    expected = transform_images(transform, images)
    for reuse_graph in (False, True):
        bound = transform.bind(BindContext(copies.size, copies.host.pool, reuse_graph))
        actual = bound.apply_batch(images, bound.draw_batch(replace(copies, host=None)))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        gradients = (
            torch.autograd.grad(result, images, images.detach(), retain_graph=True) for result in (actual, expected)
        )
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["draw", "apply", "apply_one"])
def test_subclass_of_a_batched_transform_with_a_per_copy_method_raises(method):
    with pytest.raises(TypeError, match=f"would not call its {method}"):
        type("Mine", (Noise,), {method: lambda *arguments: None})


@every_parameter
def test_every_parameter_changes_the_output(transform, name):
    grid, images = list_transform_parameters(transform)[name].range.grid, create_random_images(20, SIZE)
    first, last = (with_value(transform, name, value) for value in (grid[0], grid[-1]))
    before, after = ({k: v.value for k, v in list_transform_parameters(item).items()} for item in (transform, last))
    assert after == before | {name: grid[-1]}
    assert (
        first.smooth(transform_images(first, images)) - last.smooth(transform_images(last, images))
    ).abs().max() > 0.01


@every_parameter
def test_every_value_of_the_grid_runs(transform, name):
    for value in list_transform_parameters(transform)[name].range.grid:
        assert transform_images(with_value(transform, name, value), create_random_images(2, SIZE)).isfinite().all()


@every_parameter
def test_with_values_out_of_range_raises(transform, name):
    bounds = list_transform_parameters(transform)[name].range
    invalid_values = [
        bounds.limits[0] - 1,
        bounds.limits[1] + 1,
        math.nan,
        "3",
        True,
        *([3.5] if bounds.is_integer else []),
    ]
    for value in invalid_values:
        with pytest.raises(InputError, match=f"'s {name.split('.')[-1]} must be a .*, not {value!r}"):
            with_value(transform, name, value)


@pytest.mark.parametrize("transform", [SIA(), Chain([SIA()])], ids=str)
@pytest.mark.parametrize("name", ["blokcs", "0_blocks"])
def test_with_values_with_an_unknown_name_raises(transform, name):
    with pytest.raises(InputError, match=f"has no parameter {name}"):
        transform.with_values({name: 3})


@every_transform
def test_transform_gradient_matches_finite_differences(transform):
    images = create_random_images(COUNT, SIZE).double().requires_grad_()
    apply_batch, draws = bind_and_draw(transform, create_copies(COUNT, SIZE))
    weights, direction = torch.randn(2, *images.shape, generator=create_generator(1)).double()
    (gradient,) = torch.autograd.grad(apply_batch(images, draws), images, weights)
    if isinstance(transform, SSIM | STM):
        assert torch.equal(gradient, weights)
    else:
        upper_output, lower_output = (apply_batch(images.detach() + step * direction, draws) for step in (1e-7, -1e-7))
        assert (gradient * direction).sum() == pytest.approx(
            float(((upper_output - lower_output) * weights).sum() / 2e-7), 1e-5
        )


@every_transform
def test_transform_round_trips_through_init_args_pickle_and_defaults(transform):
    changed = with_grid_values(transform, -1)
    assert changed.with_defaults() == transform
    assert type(changed)(**changed.get_init_args()) == changed == pickle.loads(pickle.dumps(changed))
    assert str(transform).startswith(f"{type(transform).__name__}(")


@every_transform
def test_attack_step_increases_loss_of_its_transformed_copies(transform):
    def compute_loss(pixels):
        transformed = transform_images(transform, (pixels / 255).expand(5, -1, -1, -1), pool=pool, epsilon=1 / 255)
        return -goal.select_class(model(transformed).mean(0, keepdim=True))

    model, (pixels, labels) = create_classifier(), create_images(2)
    goal, pool = Goal(labels[:1]), MemoryPool(create_ids(2), pixels)
    with torch.inference_mode():
        result = Attack(transform, "1/255", steps=1, copies=5, loss="logit")(model, pixels[:1], goal, ["p0"], pool=pool)
    assert result.bad_steps.sum() == 0
    assert compute_loss(result.images) > compute_loss(pixels[:1])
