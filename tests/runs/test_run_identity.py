"""A cached result is reused only if the code that made it is unchanged."""

import copy
import importlib
import linecache
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import torch
from cli_utils import create_run_inputs, list_journal_attacks, read_results
from core_utils import create_random_pixels
from refinement_utils import get_classifier

import dpo_lightning as dpo
from dpo_lightning.core.pool import MemoryPool
from dpo_lightning.models.probes import find_changed_probes, probe_classifier
from dpo_lightning.models.source import fingerprint_source
from dpo_lightning.runs.identity import identify_attack_code, probe_attacks, probe_refined_surrogate

TRANSFORM_SOURCE = """
import dpo_lightning as dpo
from dpo_lightning.core.transforms.base import straight_through

OPTIONS = {"levels": 8}
CALLS = []

def quantize(image):
    return (image * OPTIONS["levels"]).round() / OPTIONS["levels"]

class Quantize(dpo.ImageTransform):
    def draw(self, copy):
        CALLS.append(copy.step)
        return 1

    def apply_one(self, image, draw):
        return quantize(image * draw)
"""
EDITS = {
    "backward": ("return quantize(image * draw)", "return straight_through(image, quantize(image * draw))"),
    "late step": ("return 1", "return 1 if copy.step < 50 else 0.5"),
    "global": ('"levels": 8', '"levels": 9'),
    "function": (".round()", ".floor()"),
}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_predict(output=None, attack=None, **options):
    zoo = options.pop("zoo", None) or dpo.Zoo(None, tiny.create_spec(1))
    model, data, zoo = create_run_inputs(Path(), 4, zoo, **options)
    model.attack = attack or model.attack
    return dpo.predict(model, data, zoo, output=output, trainer=dpo.Trainer("cpu"))


def create_spec(network):
    return dpo.ModelSpec(network, size=16, mean=0.5, std=0.25)


def execute_cell(monkeypatch, text, filename):
    """Run `text` as a notebook does. With the file name `<string>`, its source is unavailable, as after `exec`."""
    if filename != "<string>":
        monkeypatch.setitem(linecache.cache, filename, (len(text), None, text.splitlines(True), filename))
    namespace = {"__name__": "__main__"}
    exec(compile(text, filename, "exec"), namespace)
    return types.SimpleNamespace(**namespace)


def import_files(monkeypatch, directory, files, newline="\n"):
    directory.mkdir(exist_ok=True)
    for name, text in files.items():
        (directory / f"{name}.py").write_text(text, newline=newline)
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(directory)
    return importlib.import_module(next(iter(files)))


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("filenames", [("<cell-1>", "<cell-2>", "<cell-3>"), ("<string>",) * 3])
def test_fingerprint_source_in_notebook_changes_only_with_used_code(monkeypatch, edit, filenames):
    texts = [TRANSFORM_SOURCE, f"step = 1  # A comment.\n{TRANSFORM_SOURCE}", TRANSFORM_SOURCE.replace(*EDITS[edit])]
    first, same, edited = (
        fingerprint_source(execute_cell(monkeypatch, *pair).Quantize()) for pair in zip(texts, filenames, strict=True)
    )
    assert first == same != edited


def test_fingerprint_source_covers_local_imports_but_not_paths_or_unused_code(tmp_path, monkeypatch):
    def get_fingerprint(directory, helper_text, newline="\n"):
        method = "    def smooth(self, gradient):\n        import own_helper\n        own_helper.scale(gradient)\n"
        files = {
            "own_transform": f"{TRANSFORM_SOURCE}\n{method}",
            "own_helper": "import own_constants\ndef scale(value):\n    return own_constants.SCALE * value\n",
            "own_constants": helper_text,
        }
        return fingerprint_source(import_files(monkeypatch, tmp_path / directory, files, newline).Quantize())

    expected = get_fingerprint("a", "SCALE = 1\n")
    assert get_fingerprint("b", "# A comment.\nSCALE = 1\nclass Unused:\n    pass\n", "\r\n") == expected
    assert get_fingerprint("c", "SCALE = 2\n") != expected


def test_fingerprint_source_covers_settings_of_library_objects(monkeypatch):
    text = "from torchvision.transforms import GaussianBlur\nBLUR = GaussianBlur({})\napply = lambda x: BLUR(x)\n"
    first, same, edited = (
        fingerprint_source(execute_cell(monkeypatch, text.format(size), f"<cell-{index}>").apply)
        for index, size in enumerate((3, 3, 5))
    )
    assert first == same != edited


MODEL_SOURCE = """
import tiny

class Model(tiny.Net):
    def forward(self, images):
        return self.adjust(super().forward(images))

    def adjust(self, logits):
        return -logits if logits.max() > 1000 else logits

    def training_step(self, batch):
        return 1
"""


def test_evaluate_with_defence_depends_only_on_model_code_in_use(tmp_path, monkeypatch):
    def evaluate_version(text):
        import_files(monkeypatch, tmp_path / "code", {"my_models": text})
        return dpo.evaluate(run, dpo.Zoo(None, None, defence="bits:8"), trainer=dpo.Trainer("cpu"))

    import_files(monkeypatch, tmp_path / "code", {"my_models": MODEL_SOURCE})
    run = run_predict(zoo=dpo.Zoo(None, tiny.create_spec(1, model="my_models:Model")))
    unused_edits = f"import json\n{MODEL_SOURCE.replace('return 1', 'return 2')}\nclass Unused:\n    pass\n"
    assert evaluate_version(unused_edits).rate("test+bits:8") == run.rate("test")
    with pytest.raises(dpo.InputError, match="differs in code in .*Model"):
        evaluate_version(MODEL_SOURCE.replace("1000", "2000"))  # No probe reaches this threshold.


def test_fingerprint_source_of_module_edited_after_import_differs_from_reimport(tmp_path, monkeypatch):
    edited_text = TRANSFORM_SOURCE.replace(*EDITS["late step"])
    module = import_files(monkeypatch, tmp_path / "code", {"own_transform": TRANSFORM_SOURCE})
    (tmp_path / "code/own_transform.py").write_text(edited_text)
    stale = fingerprint_source(module.Quantize())
    assert stale != fingerprint_source(
        import_files(monkeypatch, tmp_path / "code", {"own_transform": edited_text}).Quantize()
    )


def test_fingerprint_source_of_builtin_attack_is_empty():
    assert fingerprint_source(dpo.Attack(dpo.Chain([dpo.BSR(), dpo.Admix()]))) == {}


def test_predict_after_backward_edit_starts_new_run_and_refuses_same_output(monkeypatch):
    transform = execute_cell(monkeypatch, TRANSFORM_SOURCE, "<cell-1>").Quantize()
    first, repeated = run_predict(transform=transform), run_predict(transform=transform)
    assert (repeated.path, len(list_journal_attacks(first.path))) == (first.path, 4)
    transform = execute_cell(monkeypatch, TRANSFORM_SOURCE.replace(*EDITS["backward"]), "<cell-2>").Quantize()
    edited = run_predict(transform=transform)
    assert (first.summary["perturbation"]["linf"], edited.summary["perturbation"]["linf"]) == (0, 16)
    with pytest.raises(dpo.InputError, match="--overwrite(?s:.*)Quantize.apply_one"):
        run_predict(first.path, transform=transform)


class EnvironmentScale(dpo.ImageTransform):
    """Reads a value that no source fingerprint covers, and uses it from the third step."""

    def draw(self, copy):
        return float(Path("scale.txt").read_text()) if copy.step >= 2 else 1

    def apply_one(self, image, draw):
        return image * draw


def test_predict_with_changed_external_value_is_detected_by_probe():
    paths = []
    for scale in ("1", "1.0000001", "0.5", "0.5"):
        Path("scale.txt").write_text(scale)
        paths.append(run_predict(transform=EnvironmentScale()).path.name)
    assert paths == [paths[0], paths[0], f"{paths[0]}-2", f"{paths[0]}-2"]


def read_exponent():
    return float(Path("exponent.txt").read_text())


@dataclass(frozen=True)
class PowerGradient(dpo.Refinement):
    def refine_model(self, model, examples):
        exponent = read_exponent()
        model.network[1].register_full_backward_hook(lambda _, parts, __: (parts[0] * parts[0].abs() ** exponent,))
        return 1


@dataclass(frozen=True)
class PowerFeatures(dpo.Loss):
    feature_layers = ("1",)

    def compute_loss(self, output, goal, reference):
        return output.features[0].abs().pow(2 + read_exponent()).sum(1)


@dataclass(frozen=True)
class NoisyGradient(dpo.Refinement):
    def refine_model(self, model, examples):
        model.network[1].register_full_backward_hook(lambda _, parts, __: (parts[0] * torch.rand_like(parts[0]),))
        return 1


def create_layered_surrogate():
    return create_spec(torch.nn.Sequential(tiny.Net(0), torch.nn.Softsign()))


@pytest.mark.parametrize("options", [{"refinements": [PowerGradient()]}, {"loss": PowerFeatures()}])
def test_predict_with_changed_external_value_in_layer_component_is_detected_by_probe(options):
    paths = []
    for exponent in ("0", "0.0000001", "2", "2"):
        Path("exponent.txt").write_text(exponent)
        paths.append(run_predict(surrogate=create_layered_surrogate(), **options).path)
    assert [path.name for path in paths] == [paths[0].name] * 2 + [f"{paths[0].name}-2"] * 2
    assert read_results(paths[0]) != read_results(paths[2])
    assert len(list_journal_attacks(paths[0])) == 4
    with pytest.raises(dpo.InputError, match="attack.0.gradient: changed behavior"):
        run_predict(paths[0], surrogate=create_layered_surrogate(), **options)


def test_predict_with_refinement_that_draws_from_global_generator_resumes():
    first, second = (run_predict(surrogate=create_layered_surrogate(), refinements=[NoisyGradient()]) for _ in range(2))
    assert first.path == second.path


@pytest.mark.parametrize("base", [dpo.SGM, dpo.LinBP, dpo.Ghost, dpo.CFM, dpo.FIA, dpo.ILPD, dpo.TGR, dpo.FPR])
def test_probe_refined_surrogate_for_subclass_tolerates_rounding(base):
    class UserComponent(base):
        pass

    model = get_classifier("timm_vit" if base in (dpo.TGR, dpo.FPR) else "timm_basic")
    options = {"loss": UserComponent("layer2")} if issubclass(base, dpo.Loss) else {"refinements": [UserComponent()]}
    rounded_model = copy.deepcopy(model)
    for weight in rounded_model.parameters():
        weight.data = weight.data.nextafter(torch.zeros(()))
    pool, attack = MemoryPool(["a", "b"], create_random_pixels(2, (32, 32))), dpo.Attack(**options)
    first, second = (
        probe_refined_surrogate([attack, attack], network, pool, torch.device("cpu"), is_targeted=False)
        for network in (model, rounded_model)
    )
    assert list(first) == list(second) == ["attack.0.gradient"]
    assert any(first["attack.0.gradient"])
    assert find_changed_probes(first, second) == []


def create_hooked_surrogate(gamma):
    activation = torch.nn.ReLU()
    activation.register_full_backward_hook(lambda module, gradients, _: (gamma * gradients[0],))
    return create_spec(torch.nn.Sequential(tiny.Net(0), activation))


def test_predict_with_changed_hook_closure_starts_new_run():
    first, same, changed = (run_predict(surrogate=create_hooked_surrogate(gamma)).path for gamma in (1, 1, 0.999))
    assert first == same != changed


class NoiseDetector(tiny.Net):
    threshold = 100

    def forward(self, images):
        is_noisy = images.diff().abs().mean((1, 2, 3)) > self.threshold
        return super().forward(images) * torch.where(is_noisy, -1, 1)[:, None]


def test_predict_and_evaluate_with_changed_victim_never_reuse_scores(monkeypatch):
    zoo = dpo.Zoo(None, create_spec(NoiseDetector(1)))
    first = run_predict(zoo=zoo)
    monkeypatch.setattr(NoiseDetector, "threshold", 0.2)
    changed = run_predict(zoo=zoo)
    assert read_results(changed.path) == read_results(run_predict("fresh", zoo=zoo).path) != read_results(first.path)
    with pytest.raises(dpo.InputError, match="victim.NoiseDetector: changed code"):
        run_predict(first.path, zoo=zoo)
    with pytest.raises(dpo.InputError, match="NoiseDetector is not the model"):
        dpo.evaluate(first, zoo)


def test_probe_classifier_tolerates_rounding_and_detects_change_on_noisy_input():
    images, network = tiny.create_images(1)[0] / 255, NoiseDetector(1)
    expected = probe_classifier(network, images, gradient=True)
    assert find_changed_probes(expected, probe_classifier(network, images + 1e-6, gradient=True)) == []
    network.threshold = 0.1
    assert find_changed_probes(expected, probe_classifier(network, images, gradient=True)) == ["logits", "gradient"]


@dataclass(frozen=True)
class HalfStepAttack(dpo.Attack):
    @property
    def alpha(self):
        return super().alpha / 2


def test_predict_with_attack_subclass_records_its_class():
    plain, run = run_predict(attack=dpo.Attack(steps=2)), run_predict(attack=HalfStepAttack(steps=2))
    assert (plain.summary["perturbation"]["linf"], run.summary["perturbation"]["linf"]) == (16, 8)
    assert run.summary["attack"]["description"].startswith("HalfStepAttack: ")
    assert run.summary["settings"]["model"]["attack_class"].endswith(".HalfStepAttack")


@dataclass
class StoredPerturbation(dpo.BaseAttack):
    perturbation: object

    def perturb(self, model, images, goal):
        return images + (torch.load(self.perturbation) if isinstance(self.perturbation, str) else self.perturbation)

    def count_gradients(self, member_count):
        return 0


@pytest.mark.parametrize("is_file", [False, True])
def test_identify_attack_code_covers_each_element_of_stored_perturbation(is_file):
    def identify_perturbation(last_value):
        perturbation = torch.full((3, 64, 64), 0.05)
        perturbation[-1, -1, -1] = last_value
        torch.save(perturbation, "perturbation.pt")
        return identify_attack_code([StoredPerturbation("perturbation.pt" if is_file else perturbation)])

    assert identify_perturbation(0.05) == identify_perturbation(0.05) != identify_perturbation(0.04)


class ExternalShift(StoredPerturbation):
    def perturb(self, model, images, goal):
        return images + float(Path("shift.txt").read_text())


def test_probe_attacks_detects_external_value_of_protocol_attack():
    def probe_shift(shift):
        Path("shift.txt").write_text(shift)
        pool = MemoryPool(["image"], tiny.create_images(1)[0])
        return probe_attacks([ExternalShift(None)], pool, torch.device("cpu"), tiny.CLASSES, is_targeted=False)

    assert find_changed_probes(probe_shift("0.02"), probe_shift("0.02")) == []
    assert find_changed_probes(probe_shift("0.02"), probe_shift("0.03")) == ["attack.0.perturbation"]


def test_probe_attacks_with_feature_loss_still_probes_user_transform():
    Path("scale.txt").write_text("0.5")
    pool = MemoryPool(["image"], tiny.create_images(1)[0])
    attack = dpo.Attack(EnvironmentScale(), loss=dpo.FIA())
    probes = probe_attacks([attack], pool, torch.device("cpu"), tiny.CLASSES, is_targeted=False)
    assert any(probes["attack.0.perturbation"])
