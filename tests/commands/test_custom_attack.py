"""An attack that is not the momentum loop, through the commands."""

from dataclasses import dataclass

import numpy as np
import pytest
import tiny
import torch
from cli_utils import create_run_inputs, read_pixels, read_results

import dpo_lightning as dpo


@dataclass
class StoredPerturbation(dpo.BaseAttack):
    path: str = "delta.pt"

    def perturb(self, model, images, goal):
        return images + torch.load(self.path, map_location=images.device)

    def count_gradients(self, member_count):
        return 0


class FGSM(dpo.BaseAttack):
    def perturb(self, model, images, goal):
        loss = torch.nn.functional.cross_entropy(model(images.requires_grad_()), goal.labels)
        return images + self.budget * torch.autograd.grad(loss, images)[0].sign()

    def count_gradients(self, member_count):
        return member_count


@pytest.fixture
def levels(tmp_path, monkeypatch):
    """Store a perturbation of up to 12 levels as `delta.pt` in the working directory, and return it."""
    monkeypatch.chdir(tmp_path)
    values = torch.randint(-12, 13, (3, tiny.SIZE, tiny.SIZE), generator=torch.Generator().manual_seed(0))
    torch.save(values / 255, "delta.pt")
    return values.permute(1, 2, 0).numpy()


def run_attack(tmp_path, output, **options):
    _, data, zoo = create_run_inputs(tmp_path, 6)
    return dpo.predict(dpo.TransferAttack(tiny.create_spec(0), **options), data, zoo, output=tmp_path / output)


def test_stored_perturbation_is_projected_repeats_from_its_config_and_is_not_cached_after_an_edit(
    cli, tmp_path, levels
):
    run = run_attack(tmp_path, "a", attack=StoredPerturbation(), epsilon="8/255")
    for name, clean in read_pixels("a/clean").items():
        assert np.array_equal(read_pixels("a/images")[name], (clean + levels.clip(-8, 8)).clip(0, 255))
    assert "StoredPerturbation(path=delta.pt), ε=8/255" in str(run)
    assert "StoredPerturbation" in dpo.report(run).read_text()
    cli("predict", "--config=a/config.yaml", "--output=b")
    assert read_results("b") == read_results("a")
    torch.save(-torch.load("delta.pt"), "delta.pt")
    with pytest.raises(dpo.InputError, match="--overwrite"):
        run_attack(tmp_path, "a", attack=StoredPerturbation(), epsilon="8/255")


def test_attack_with_gradients_matches_one_step_of_the_loop(tmp_path):
    custom, loop = run_attack(tmp_path, "a", attack=FGSM()), run_attack(tmp_path, "b", transform=None, steps=1)
    assert read_results(custom.path) == read_results(loop.path)
    assert custom.summary["gradients"] == 6


def test_benchmark_compares_it_with_the_loop(tmp_path, levels):
    _, data, zoo = create_run_inputs(tmp_path, 6)
    options = {
        "surrogates": [tiny.create_spec(0)],
        "config": {"model.epsilon": "8/255"},
        "gradients": 4,
        "seeds": [0, 1],
    }
    result = dpo.benchmark(["mi", StoredPerturbation()], data=data, zoo=zoo, **options)
    expected = run_attack(tmp_path, "a", attack=StoredPerturbation(), epsilon="8/255")
    assert [run.summary["gradients"] for run in result.runs] == [24, 24, 0, 0]
    assert read_results(result.runs[-1].path) == read_results(expected.path)


def test_option_replaces_that_of_the_attack_only_if_it_is_set():
    attack = dpo.Attack(epsilon="8/255", steps=3)
    assert dpo.TransferAttack(attack=attack).attack == attack
    assert dpo.TransferAttack(attack=attack, epsilon="16/255").attack == dpo.Attack(steps=3)


def test_options_and_searches_of_the_loop_are_refused():
    with pytest.raises(dpo.InputError, match="FGSM has no option steps"):
        dpo.TransferAttack(attack=FGSM(), steps=3)
    with pytest.raises(dpo.InputError, match="must be an instance"):
        dpo.TransferAttack(attack=FGSM)
    for command in (dpo.optimize, dpo.sweep):
        with pytest.raises(dpo.InputError, match="vary the momentum loop"):
            command(dpo.TransferAttack(attack=FGSM()))
