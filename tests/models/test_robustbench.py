from importlib.util import find_spec

import pytest
import tiny
import torch

from dpo_lightning.downloads import get_cache_directory
from dpo_lightning.models.libraries import import_robustbench_utils
from dpo_lightning.models.spec import GROUPS, parse_models
from dpo_lightning.models.validation import load_model

# Not importorskip: an extra that is installed and cannot be imported must fail.
pytestmark = pytest.mark.skipif(not find_spec("robustbench"), reason="needs robustbench and its extra")


@pytest.mark.parametrize("name", GROUPS["paper_robust"])
def test_load_model_accepts_each_robust_model(name, monkeypatch):
    """With random weights: some of these models branch on values, which rules out the meta device."""
    utils, requested_paths = import_robustbench_utils(), []
    monkeypatch.delattr(utils, "gdown")
    monkeypatch.setattr(utils, "download_gdrive_new", lambda _, path: requested_paths.append(str(path)))
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: {})
    monkeypatch.setattr(utils, "_safe_load_state_dict", lambda model, *args: model)
    (spec,) = parse_models(name)
    metadata = load_model(spec, tiny.create_images(2)[0] / 255).metadata
    assert [metadata[key] for key in ("classes", "size", "mean", "std")] == [1000, 224, [0] * 3, [1] * 3]
    assert requested_paths[0].startswith(
        str(get_cache_directory() / "robustbench/imagenet/Linf" / name.partition(":")[2])
    )
