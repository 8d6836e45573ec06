"""Stored configs are converted on reading."""

from pathlib import Path

import pytest

from dpo_lightning.runs.migration import migrate_config


def create_combination(name, *members):
    return {"class_path": name, "init_args": {"members": list(members)}}


def test_migrate_config_renames_positional_parameters():
    noise = {"class_path": "Noise"}
    transform = create_combination("Chain", noise, create_combination("OneOf", {"class_path": "mine.Blur"}, noise))
    config = {
        "model": {"transform": transform},
        "tune": ["1_0_radius", "1_share", "decay", "7_radius"],
        "space": {"0_amplitude": [0.1], "1_1_amplitude": [0.2]},
    }
    assert migrate_config(config, Path("config.yaml")) == config | {
        "tune": ["Blur.radius", "OneOf.share", "decay", "7_radius"],
        "space": {"Noise#1.amplitude": [0.1], "Noise#2.amplitude": [0.2]},
    }


@pytest.mark.parametrize("value", ["null", [1], 5, {"members": 5}, None])
def test_migrate_config_leaves_invalid_values_to_parser(value):
    config = {"model": {"transform": {"class_path": "BSR", "init_args": value}}, "transforms": value, "space": value}
    assert migrate_config(config, Path("config.yaml")) == config


def test_migrate_config_relocates_missing_paths_only_in_run_directory(tmp_path):
    for name in ("runs/first/run.json", "weights/net.pt", "net.pt", "tuned/config.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    config = {"zoo": [{"checkpoint": "/moved/weights/net.pt"}, "hf:/moved/tuned", "/moved/lost.pt", "hf:owner/name"]}
    expected = [{"checkpoint": f"{tmp_path}/weights/net.pt"}, f"hf:{tmp_path}/tuned", *config["zoo"][2:]]
    assert migrate_config(config, tmp_path / "runs/first/config.yaml") == {"zoo": expected}
    assert migrate_config(config, tmp_path / "config.yaml") == config
