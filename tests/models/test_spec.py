import re

import numpy as np
import pytest
import timm
import tiny
import torch
import yaml

from dpo_lightning.core.transforms import BSR, SSIM, Admix
from dpo_lightning.exceptions import InputError
from dpo_lightning.models.classifier import Classifier
from dpo_lightning.models.factory import build_network
from dpo_lightning.models.paper import PAPER, paper_values
from dpo_lightning.models.spec import GROUPS, parse_models


@pytest.mark.parametrize(
    ("models", "labels"),
    [
        (None, []),
        ("none", []),
        ("resnet18", ["resnet18.a1_in1k"]),
        ("resnet18.tv_in1k, r50 + JPEG", ["resnet18.tv_in1k", "resnet50.a1_in1k+jpeg:75"]),
        ("compact_test+bits:3", ["resnet18.a1_in1k+bits:3", "convnext_base.fb_in22k_ft_in1k+bits:3"]),
        ("ens_cnns", ["resnet18.a1_in1k", "resnet34.a1_in1k", "resnet50.a1_in1k"]),
        ({"model": "ens_cnns", "size": 192}, [f"resnet{depth}.a1_in1k@192px" for depth in (18, 34, 50)]),
        ([tiny.create_spec(1, defence="resize_pad"), ["hf:user/model"]], ["net1+resize_pad:1.1", "hf:user/model"]),
        ({"model": "hf:models/cats+dogs,v2"}, ["hf:models/cats+dogs,v2"]),
        ({"model": "resnet18", "checkpoint": __file__, "mean": [0, 0, 0]}, ["resnet18@test_spec.py"]),
    ],
)
def test_parse_models_assigns_labels_and_round_trips_through_yaml(models, labels):
    specs = parse_models(models)
    assert [spec.label for spec in specs] == labels
    assert parse_models(yaml.safe_load(yaml.safe_dump([spec.get_config() for spec in specs]))) == specs


def test_parse_models_labels_module_by_class():
    (spec,) = parse_models(torch.nn.Sequential(tiny.Net(), torch.nn.ReLU()))
    assert (spec.label, spec.get_config()) == ("Sequential", "<Sequential object from Python>")


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ("resnet18.a9", "no pretrained weights called resnet18.a9. It has .*resnet18.a1_in1k"),
        ("", "name is empty"),
        (18, "not a model"),
        ({"model": "resnet18", "num_classes": 3, 1: 2}, "This one has model, num_classes, 1"),
        ({"size": 224}, "needs the key model"),
        ({"model": "resnet18", "checkpoint": "absent.pt"}, "absent.pt does not exist"),
        ({"model": "resnet18", "checkpoint": 3}, "3 does not exist"),
        ({"model": "resnet18", "classes": 1}, "2 or more"),
        ({"model": "resnet18", "size": [224, 22.4]}, "whole number|integer"),
        ({"model": "resnet18", "args": None}, "args are a mapping"),
        ({"model": "ens_cnns", "name": "custom"}, "several models"),
        ({"model": "resnet18", "ema": "no"}, "ema must be true or false"),
        ({"model": "resnet18", "std": "1/0"}, "one number or three"),
        ({"model": "resnet18", "channel_order": "grb"}, "must be rgb or bgr"),
        ("resnet18+blur", "no defence called blur"),
    ],
)
def test_parse_models_rejects_invalid_spec(models, message):
    with pytest.raises(InputError, match=message):
        parse_models(models)


def test_paper_zoos_have_eight_models_and_no_surrogate():
    assert [len(zoo) for zoo in PAPER["zoos"].values()] == [8, 8, 8]
    assert len({name for group in (*PAPER["zoos"].values(), *PAPER["surrogates"].values()) for name in group}) == 30


@pytest.mark.parametrize("name", sorted({name for group in GROUPS.values() for name in group if ":" not in name}))
def test_build_network_builds_every_named_timm_model(name, monkeypatch):
    create = timm.create_model

    def create_on_meta_device(name, pretrained):
        with torch.device("meta"):
            return create(name)

    monkeypatch.setattr(timm, "create_model", create_on_meta_device)
    monkeypatch.setattr(torch.nn.Module, "cpu", lambda module: module)
    # Older releases of timm read stochastic depth's rates with `item`, which a meta tensor does not support.
    linspace = torch.linspace
    monkeypatch.setattr(torch, "linspace", lambda *args, **kwargs: linspace(*args, **kwargs | {"device": "cpu"}))
    (spec,) = parse_models(name)
    network, metadata = build_network(spec)
    with torch.device("meta"), torch.no_grad():
        assert Classifier(network, **metadata).eval()(torch.empty(2, 3, 224, 224)).shape == (2, 1000)
    is_299_pixels = name.startswith(("xception71", "inception"))
    assert (spec.label, metadata["size"]) == (name, [299 if is_299_pixels else 224] * 2)
    assert metadata["mean"][0] == (0.5 if is_299_pixels or name.startswith(("vit", "beit")) else 0.485)


def test_paper_values_returns_transform_arguments():
    assert paper_values(BSR, "r50", "U10") == {"blocks": 3, "degrees": 40}
    assert list(paper_values(Admix, "vit_s16", "T200").values()) == [0.42]
    assert list(paper_values(SSIM, "ens_cnns", "U100").values()) == [0.3]
    with pytest.raises(InputError, match="in place of U10 it has U100"):
        paper_values(BSR, "ens_vits", "U10")


def test_paper_values_match_table_2(shared):
    lines = (shared / "paper.txt").read_text("utf-8").splitlines()
    end = next(number for number, line in enumerate(lines) if line.startswith("Table 2:"))
    rows = [line.split("\t") for line in lines[:end] if line][-8:]
    expected = {}
    for attack, top, left in (("Admix", 0, 3), ("SSIM", 0, 11), ("STM", 4, 3), ("BSR", 4, 11)):
        assert rows[top][left - 3].startswith(attack)
        for surrogate, row in zip(("r50", "vit_s16", "ens_cnns", "ens_vits"), rows[top:], strict=False):
            cells = zip(("U2", "U10", "U50", "U100", "T200"), row[left:], strict=False)
            expected.setdefault(attack, {})[surrogate] = {
                column: [float(number) for number in re.findall(r"[\d.]+", cell)]
                for column, cell in cells
                if cell != "-"
            }
    assert PAPER["tuned"] == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("1/255", 1 / 255),
        (["127.5/255", "1e-1", 1], [0.5, 0.1, 1]),
        (np.array([0.1, 0.2, 0.3]), [0.1, 0.2, 0.3]),
        (np.float32(0.5), 0.5),
        (torch.tensor([0.5, 0.25, 1]).view(3, 1, 1), [0.5, 0.25, 1]),
        ((np.float64(0.5),), [0.5]),
    ],
)
def test_mean_and_std_may_be_fractions_or_arrays(value, expected):
    (spec,) = parse_models({"model": "resnet18", "mean": value, "std": value, "size": np.array([32, 96])})
    config = yaml.safe_load(yaml.safe_dump(spec.get_config()))
    assert (config["mean"], config["std"], config["size"]) == (expected, expected, [32, 96])


def test_zoo_of_six_extends_the_compact_zoos_with_two_transformers():
    labels = [spec.label.partition("_")[0].partition(".")[0] for spec in parse_models("compact_six")]
    assert labels == ["efficientnet", "vit", "resnet18", "convnext", "deit", "swin"]
