"""Background I/O, bounded buffers, and the run identity."""

import json
import time
from dataclasses import dataclass
from unittest.mock import Mock

import pytest
import tiny
import torch
from cli_utils import create_run_inputs, read_results

import dpo_lightning as dpo
from dpo_lightning.engine.batches import prefetch
from dpo_lightning.runs.config import get_attack_key


def test_predict_with_overlap_and_small_buffers_matches_synchronous_run(tmp_path, monkeypatch):
    dpo.predict(*create_run_inputs(tmp_path), output=tmp_path / "expected")
    for module in ("batches", "writer"):
        monkeypatch.setattr(f"dpo_lightning.engine.{module}.should_overlap_io", lambda device: True)
    monkeypatch.setattr("dpo_lightning.data.dataset.BUFFER_BYTES", 5 * 3 * tiny.SIZE**2)
    monkeypatch.setattr("dpo_lightning.engine.model_cache.fits_on_device", lambda model, device: False)
    model, data, zoo = create_run_inputs(tmp_path)
    data.batch_size = 2
    dpo.predict(model, data, zoo, output=tmp_path / "actual")
    assert read_results(tmp_path / "actual") == read_results(tmp_path / "expected")
    assert len(list((tmp_path / "actual/clean").iterdir())) == 12


def test_predict_after_failed_background_write_raises_and_writes_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr("dpo_lightning.engine.writer.should_overlap_io", lambda device: True)
    monkeypatch.setattr("dpo_lightning.engine.writer.write_png", write_png := Mock(side_effect=ZeroDivisionError))
    model, data, zoo = create_run_inputs(tmp_path)
    data.batch_size = 1
    with pytest.raises(ZeroDivisionError):
        dpo.predict(model, data, zoo, output=tmp_path / "run")
    assert write_png.call_count == 1


def test_prefetch_with_slow_consumer_loads_one_item_ahead():
    loaded = []
    for item in prefetch(lambda index: loaded.append(index) or index, range(5), torch.device("cuda")):
        time.sleep(0.01)
        assert item < len(loaded) <= item + 2
    assert loaded == list(range(5))


def test_get_attack_key_with_new_option_changes_only_when_set():
    @dataclass(frozen=True)
    class ExtendedAttack(dpo.Attack):
        added: int = 0

    assert get_attack_key(dpo.Attack()) == get_attack_key(ExtendedAttack()) != get_attack_key(ExtendedAttack(added=1))


def test_predict_without_stored_sampler_resumes_only_with_version_1(tmp_path, monkeypatch, no_gradients):
    monkeypatch.setattr("dpo_lightning.engine.identity.SAMPLER_VERSION", 1)
    run = dpo.predict(*create_run_inputs(tmp_path), output=tmp_path / "run")
    manifest = json.loads((run.path / "run.json").read_text())
    del manifest["identity"]["sampler"]
    (run.path / "run.json").write_text(json.dumps(manifest))
    no_gradients()
    assert dpo.predict(*create_run_inputs(tmp_path, compile=False), output=run.path).rate() == run.rate()
    monkeypatch.setattr("dpo_lightning.engine.identity.SAMPLER_VERSION", 2)
    with pytest.raises(dpo.InputError, match="sampler version 1.*version 2"):
        dpo.predict(*create_run_inputs(tmp_path), output=run.path)
    assert dpo.Run(run.path).rate() == run.rate()
