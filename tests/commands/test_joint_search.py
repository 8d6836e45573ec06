"""`optimize --search=joint` on the tiny models."""

import pytest
from cli_utils import create_run_inputs, list_journal_attacks, read_results

import dpo_lightning as dpo
from dpo_lightning.engine.surrogate import PreparedSurrogate

SPACE = {"amplitude": [0.1, 0.5], "step_size": ["0.1eps", "0.5eps"]}


def record_batches(monkeypatch, limit=None):
    """Return a list that receives the image IDs of each batch. Batch number `limit` is interrupted."""
    batches, run_attack = [], PreparedSurrogate.run_attack

    def record_batch(self, attack, pixels, goal, ids, *arguments):
        if len(batches) == limit:
            raise KeyboardInterrupt
        batches.append(ids)
        return run_attack(self, attack, pixels, goal, ids, *arguments)

    monkeypatch.setattr(PreparedSurrogate, "run_attack", record_batch)
    return batches


def test_joint_search_on_full_grid_matches_predict_with_full_batches(tmp_path, monkeypatch):
    batches = record_batches(monkeypatch)
    run = dpo.optimize(*create_run_inputs(tmp_path), space=SPACE, max_gradients=10**6, holdout=0, output=tmp_path / "a")
    assert [len(set(ids)) for ids in batches] == [12] * (4 + 2)
    search = run.summary["search"]
    assert (search["method"], len(search["trials"]), run.summary["gradients"]) == ("joint", 4, 4 * 12 * 6)
    for number, trial in enumerate(search["trials"]):
        inputs = create_run_inputs(tmp_path, transform=dpo.Noise(trial["amplitude"]), step_size=trial["step_size"])
        assert trial["rate"] == pytest.approx(
            dpo.predict(*inputs, output=tmp_path / str(number)).rate("validation").rate
        )
    assert run.best["step_size"] == pytest.approx(8 / 255)
    effect = search["effects"]["step_size"]
    assert effect["worst_value"] == pytest.approx(1.6 / 255)
    assert effect["low"] < effect["difference"] < effect["high"]
    assert f"{100 * effect['difference']:+.1f} points" in dpo.report(run).read_text()


def test_joint_search_after_interruption_repeats_no_batch_and_has_written_no_image(tmp_path, monkeypatch):
    def run_search(name):
        options = {"tune": "amplitude,decay", "max_gradients": 600, "output": tmp_path / name}
        return dpo.optimize(*create_run_inputs(tmp_path, 20), **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        finished = record_batches(patch, limit=5)
        run_search("resumed")
    assert not list(tmp_path.glob("resumed/**/*.png"))
    remaining = record_batches(monkeypatch)
    resumed = run_search("resumed")
    attack_count = sum(map(len, [*finished, *remaining]))
    expected = run_search("expected")
    assert attack_count == len(list_journal_attacks(expected.path))
    assert resumed.summary["search"] == expected.summary["search"]
    assert read_results(resumed.path) == read_results(expected.path)
