"""`TransferAttack(model, ...)(images, labels)`, as a torchattack user calls it."""

import copy
import pickle
from contextlib import nullcontext

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from core_utils import create_classifier, create_random_images, create_resnet
from hypothesis import given
from hypothesis import strategies as st
from tiny import SIZE, Net, create_images, create_spec
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpo_lightning as dpo

IMAGES, LABELS = create_random_images(4), torch.arange(4)


def compute_fgsm(model, images, labels, epsilon):
    images = images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(images), labels), images)
    return (images.detach() + epsilon * gradient.sign()).clamp(0, 1)


def assert_same_images(actual, expected):
    """Rounding may flip the sign of a gradient that is close to zero."""
    assert ((actual - expected).abs() > 1e-6).float().mean() < 0.005


@pytest.mark.parametrize(
    ("create_surrogate", "model"),
    [
        (Net, Net()),
        (lambda: dpo.ModelSpec(Net(), mean=0.5, std=0.25), create_classifier()),
        (lambda: create_spec(0), create_classifier()),
        (
            lambda: [create_classifier(), create_spec(1)],
            lambda x: (create_classifier()(x) + create_classifier(1)(x)) / 2,
        ),
    ],
    ids=["module", "normalized", "loaded", "ensemble"],
)
def test_one_step_is_fgsm_at_the_unrounded_epsilon(create_surrogate, model):
    attack = dpo.TransferAttack(create_surrogate(), dpo.Identity(), 0.03, steps=1)
    with torch.inference_mode():
        result = attack(IMAGES, LABELS)
    assert_same_images(result, compute_fgsm(model, IMAGES, LABELS, 0.03))
    assert_same_images(attack(IMAGES), compute_fgsm(model, IMAGES, model(IMAGES).argmax(1), 0.03))
    assert torch.equal(copy.deepcopy(attack)(IMAGES, LABELS), result)


def test_timm_module_gets_the_preprocessing_of_its_config():
    network = Net()
    network.pretrained_cfg = {"input_size": (3, SIZE, SIZE), "mean": (0.5,) * 3, "std": (0.25,) * 3}
    images = create_random_images(4, (20, 24))
    result = dpo.TransferAttack(network, None, 0.03, steps=1)(images, LABELS)
    assert_same_images(result, compute_fgsm(create_classifier(), images, LABELS, 0.03))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@given(epsilon=st.floats(0.02, 0.3), norm=st.sampled_from([dpo.Linf(), dpo.L2()]), casts_model=st.booleans())
def test_result_has_the_dtype_and_is_within_epsilon_of_the_input(dtype, epsilon, norm, casts_model):
    images, model = (1.2 * IMAGES - 0.1).clamp(0, 1).to(dtype), Net().to(dtype if casts_model else torch.float32)
    attack = dpo.TransferAttack(model, None, epsilon, 2, step_size="eps", norm=norm, random_start=True)
    result = attack(images.requires_grad_(), LABELS)
    assert (result.dtype, result.shape, result.requires_grad) == (dtype, images.shape, False)
    assert 0 <= result.min() <= result.max() <= 1
    distances = (result.double() - images).flatten(1).norm(2 if norm == dpo.L2() else torch.inf, 1)
    assert distances.max() <= epsilon * (1 + 1e-6)
    assert distances.min() > (0.95 * epsilon if dtype.itemsize > 2 else 0)


def test_uint8_input_gives_the_pixels_of_attack():
    pixels, labels = create_images(4)
    expected = dpo.Attack(steps=2)(Net(), pixels, dpo.Goal(labels)).images
    assert torch.equal(dpo.TransferAttack(Net(), None, steps=2)(pixels, labels[:, None].int()), expected)


@pytest.mark.parametrize("options", [{}, {"transform": None, "random_start": True}])
def test_each_call_and_row_has_new_draws_that_the_seed_reproduces(options):
    def call_twice(seed):
        attack = dpo.TransferAttack(model, steps=1, copies=1, seed=seed, **options)
        return torch.stack([attack(IMAGES[[0, 0]], LABELS[[0, 0]]) for _ in range(2)])

    model, state = Net(), torch.get_rng_state()
    results = call_twice(0)
    assert len(torch.cat([results, call_twice(1)]).flatten(0, 1).unique(dim=0)) == 8
    assert torch.equal(results, call_twice(0))
    assert torch.equal(state, torch.get_rng_state())


def test_calls_of_one_step_alternate_between_all_members():
    attack = dpo.TransferAttack([Net(0), Net(1)], None, steps=1, ensemble="alternate")
    assert len(torch.stack([attack(IMAGES, LABELS) for _ in range(12)]).unique(dim=0)) == 2


@pytest.mark.parametrize("options", [{}, {"refinements": [dpo.SGM()]}, {"loss": dpo.FIA(samples=1)}], ids=str)
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_call_sees_the_current_weights_and_leaves_the_model_unchanged(options, mode):
    def create_attack(model):
        return dpo.TransferAttack(model, None, steps=1, **options)

    model = create_resnet().train()
    model.bn1.eval().requires_grad_(False)
    attack, reference = create_attack(model), create_attack(other := create_resnet())
    first = attack(IMAGES, LABELS)
    reference(IMAGES, LABELS)
    F.cross_entropy(model(IMAGES), LABELS).backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    other.load_state_dict(model.state_dict())

    def get_state():
        gradients = [(weight.requires_grad, weight.grad) for weight in model.parameters()]
        return copy.deepcopy((model.state_dict(), gradients, [module.training for module in model.modules()]))

    pending_loss, before = model(IMAGES).sum(), get_state()
    other.load_state_dict(before[0])
    with mode():
        second = attack(IMAGES, LABELS)
    torch.testing.assert_close(get_state(), before, rtol=0, atol=0)
    assert torch.equal(second, reference(IMAGES, LABELS))
    assert (first != second).float().mean() > 0.1
    pending_loss.backward()


class AdversarialTraining(pl.LightningModule):
    def __init__(self, attacks_itself):
        super().__init__()
        self.network, self.margins = nn.Sequential(nn.BatchNorm2d(3), Net()), []
        self.attack = dpo.TransferAttack(self if attacks_itself else self.network, None, steps=2, random_start=True)

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch):
        return F.cross_entropy(self(self.attack(*batch)), batch[1])

    def validation_step(self, batch):
        self.margins.append(dpo.Goal(batch[1]).compute_margin(self(self.attack(*batch))).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


@pytest.mark.parametrize(("attacks_itself", "precision"), [(False, "32-true"), (True, "bf16-mixed")])
def test_adversarial_training_in_a_lightning_module(attacks_itself, precision, tmp_path):
    module, loader = AdversarialTraining(attacks_itself), DataLoader(TensorDataset(IMAGES, LABELS), 4)
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=5, precision=precision, default_root_dir=tmp_path, **options)
    trainer.fit(module, loader, loader)
    assert module.margins[-1] < 0 < module.margins[0]
    assert module.network[0].num_batches_tracked == 5
    assert set(module.state_dict()) == {f"network.{key}" for key in module.network.state_dict()}
    restored = pickle.loads(pickle.dumps(module))
    assert torch.equal(restored.attack(IMAGES, LABELS), module.attack(IMAGES, LABELS))


@pytest.mark.parametrize(("target", "targets"), [(2, None), ("data", torch.full([4], 2))])
def test_targeted_call_reaches_the_target(target, targets):
    result = dpo.TransferAttack(Net(), None, 0.3, target=target)(IMAGES, torch.zeros(4).long(), targets)
    assert Net()(result).argmax(1).tolist() == [2] * 4


def test_call_runs_any_attack():
    class Shift(dpo.BaseAttack):
        def perturb(self, model, images, goal):
            return images + torch.rand(()) + 0.5

        def count_gradients(self, member_count):
            return 0

    module = dpo.TransferAttack(Net(), attack=Shift(), epsilon=0.03)
    torch.testing.assert_close(module(IMAGES, LABELS), (IMAGES + 0.03).clamp(max=1))


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Net(), (IMAGES[0], LABELS), r"shape \(B, 3, H, W\)"),
        (Net(), (IMAGES.numpy(), LABELS), "not a ndarray"),
        (Net(), (torch.cat([IMAGES[:3], IMAGES[3:] - 0.5]), LABELS), "Do not normalise"),
        (Net(), (IMAGES, LABELS[:3]), "labels must be 4 class indices"),
        (Net(), (IMAGES, F.one_hot(LABELS).float()), "argmax"),
        (Net(), (IMAGES, LABELS + 1), "row 3"),
        (Net(), (IMAGES, LABELS, LABELS), 'target="data"'),
        (nn.Sequential(Net(), nn.Softmax(1)), (IMAGES, LABELS), "Remove its softmax"),
        (Net(classes=1), (IMAGES, LABELS), "2 classes or more"),
    ],
)
def test_call_with_invalid_input_raises(model, arguments, message):
    with pytest.raises(dpo.InputError, match=message):
        dpo.TransferAttack(model)(*arguments)


def test_call_without_a_gradient_warns():
    model = nn.Sequential(nn.Threshold(2, 0.5), Net())
    with pytest.warns(UserWarning, match="zero or non-finite gradient") as records:
        dpo.TransferAttack(model, None, steps=1)(IMAGES, LABELS)
    assert records[0].filename == __file__
