"""Runs with fitted heads, galleries and the embedding loss."""

import shutil
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from cli_utils import list_journal_attacks, read_results
from PIL import Image
from torch import nn

import dpo_lightning as dpo
from dpo_lightning.exceptions import InputError

PIXELS, LABELS = tiny.create_images(16)


class Backbone(nn.Sequential):
    """A classifier of 9 unrelated classes, on 20 features that separate the images' classes."""

    def __init__(self, seed=0):
        super().__init__(tiny.Net(seed, 20), nn.Linear(20, 9))
        self[1].weight.data, self[1].bias.data = torch.arange(180.0).square().cos().view(9, 20), torch.zeros(9)


def create_backbone_spec(seed, **fields):
    return tiny.create_spec(seed, model=f"{__name__}:Backbone", **fields)


def create_encoder_spec(seed, **fields):
    return tiny.create_spec(seed, args={"seed": seed, "classes": 20}, **fields)


@pytest.fixture(autouse=True)
def write_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_data("photos", 16)
    tiny.write_data("references", 12, seed=1)


def run_predict(output="run", victim=None, limit=None, overwrite=False, **options):
    model = dpo.TransferAttack(**{"surrogate": create_backbone_spec(0), "transform": None, "steps": 3} | options)
    data, zoo = dpo.ImageData("photos", limit, classes=list("abcd")), dpo.Zoo(None, victim or tiny.create_spec(3))
    return dpo.predict(model, data, zoo, output=output, overwrite=overwrite)


def join_notes(run):
    return " ".join(run.summary["notes"])


def test_other_classes_get_fitted_head_that_beats_label_free_attack():
    fitted, label_free = run_predict(), run_predict("label_free", fit_head=False)
    assert (fitted.summary["label_space"], label_free.summary["label_space"]) == ("fitted", "separate")
    assert "fitted on 16 labelled images. Its cross-validated accuracy is 100.0%" in join_notes(fitted)
    assert "label-free" in join_notes(label_free)
    assert fitted.rate().hits > label_free.rate().hits
    assert read_results(dpo.predict(**dpo.load_config("label_free/config.yaml", output="again")).path) == read_results(
        label_free.path
    )
    scorer = dpo.ZooScorer(dpo.Zoo(None, tiny.create_spec(3)))
    trainer = pl.Trainer(accelerator="cpu", callbacks=[scorer], logger=False, enable_progress_bar=False)
    trainer.predict(dpo.TransferAttack(create_backbone_spec(0), None, steps=3), dpo.ImageData("photos"))
    assert scorer.rate() == fitted.rate()


def test_head_is_fitted_on_features_and_serves_targeted_ensemble():
    assert read_results(run_predict().path) == read_results(
        run_predict("encoder", surrogate=create_encoder_spec(0, head="fit")).path
    )
    members = [create_backbone_spec(0), create_encoder_spec(1, head="fit")]
    assert run_predict("targeted", surrogate=members, target="data", epsilon="32/255").rate().hits > 8


def test_too_few_images_give_label_free_attack_or_error():
    run = run_predict(limit=11)
    assert run.summary["label_space"] == "separate"
    assert "the class d has 2 images, and needs 3" in join_notes(run)
    with pytest.raises(InputError, match="targeted attack.*the class d has 2"):
        run_predict("targeted", limit=11, target="data")
    with pytest.raises(InputError, match="is an encoder.*loss=embedding"):
        run_predict("encoder", limit=11, surrogate=create_encoder_spec(0, head="fit"))
    run_predict("encoder", limit=11, surrogate=create_encoder_spec(0, head="fit"), loss="embedding")


def test_fitted_run_resumes_and_grows_only_with_same_head():
    run_predict(limit=12)
    assert len(list_journal_attacks(run_predict(limit=12).path)) == 12
    with pytest.raises(InputError, match="cannot take more images, since the surrogate's head is fitted on them"):
        run_predict()
    surrogate = create_encoder_spec(0, head="fit", images="references")
    run_predict("grown", limit=12, surrogate=surrogate)
    grown = run_predict("grown", surrogate=surrogate)
    assert read_results(grown.path) == read_results(run_predict("whole", surrogate=surrogate).path)


def test_label_free_run_of_earlier_release_resumes_until_overwritten():
    stored = read_results(run_predict(fit_head=False).path)
    assert "fit_head" not in Path("run/run.json").read_text()
    run = run_predict()
    assert (read_results(run.path), run.summary["settings"]["model"]["fit_head"]) == (stored, False)
    assert run_predict(overwrite=True).summary["label_space"] == "fitted"


@pytest.mark.parametrize("head", ["fit", "gallery"])
def test_victim_head_rejects_scored_image_and_detects_edit(head):
    victim = create_encoder_spec(3, head=head, images="references")
    run = run_predict(victim=victim, limit=4)
    assert run.rate("test", "clean_accuracy").rate == 1
    assert ("The head of net3 is fitted on 12" in join_notes(run)) == (head == "fit")
    assert len(dpo.evaluate(run, dpo.Zoo(None, None, defence="bits:4")).summary["models"]) == 2
    shutil.copy("photos/images/p00001.png", "references/images/p00005.png")
    with pytest.raises(InputError, match="victim.net3: changed head"):
        run_predict(victim=victim, limit=4)
    model, zoo = dpo.TransferAttack(tiny.create_spec(0), None, steps=1), dpo.Zoo(None, victim)
    for size in (16, 12):
        with pytest.raises(InputError, match="has seen 1 image on which it would be scored, such as p00001"):
            dpo.predict(model, dpo.ImageData("photos", 4, size=size), zoo, output="other")


def test_optimize_fits_heads_without_held_out_images():
    model = dpo.TransferAttack(create_backbone_spec(0), dpo.Noise(), steps=1, copies=1)
    data = dpo.ImageData(tiny.write_data("many", 40))
    zoo = dpo.Zoo(create_backbone_spec(1), create_encoder_spec(3, head="gallery", images="references"))
    run = dpo.optimize(model, data, zoo, space={"amplitude": [0.0, 0.3]}, search="grid", output="run")
    assert run.summary["surrogate"][0]["head"]["images"] == run.summary["holdout"]["tuning_images"] < 40
    assert "tuned on net1, with heads fitted on the tuning images" in join_notes(run)


def test_embedding_loss_of_ensemble_follows_mean_cosine():
    networks, target = [tiny.Net(0, 20), tiny.Net(1, 7)], PIXELS[3:4] / 255
    specs = [{"model": "tiny:Net", "args": {"seed": seed, "classes": width}} for seed, width in ((0, 20), (1, 7))]
    specs = [spec | {"size": 16, "mean": 0, "std": 1} for spec in specs]
    images = (PIXELS[:2] / 255).requires_grad_()
    sum(F.cosine_similarity(network(images), network(target)).sum() for network in networks).backward()
    attack = dpo.TransferAttack(specs, None, steps=1, loss=dpo.Embedding("photos/images/p00003.png"))
    assert ((attack(images.detach()) - images).sign() == images.grad.sign()).float().mean() > 0.99


def test_embedding_target_is_decoded_like_data():
    color, alpha = PIXELS[3].permute(1, 2, 0).numpy(), np.zeros((16, 16), np.uint8)
    alpha[:8] = 255
    Image.fromarray(np.dstack([color, alpha])).save("transparent.png")
    Image.fromarray(np.where(alpha[..., None], color, 255)).save("white.png")
    Image.fromarray(color[..., 0].astype(np.uint16) * 257).save("grey16.png")
    Image.fromarray(color[..., 0]).save("grey8.png")
    transparent, white, grey16, grey8 = (
        dpo.TransferAttack(tiny.Net(0, 20), None, steps=1, loss=dpo.Embedding(f"{name}.png"))(PIXELS[:2] / 255)
        for name in ("transparent", "white", "grey16", "grey8")
    )
    assert torch.equal(transparent, white)
    assert torch.equal(grey16, grey8)
    assert not torch.equal(white, grey8)


def test_embedding_refuses_two_targets_for_one_image():
    shutil.copytree("references/images", "targets")
    Image.open("targets/p00001.png").save("targets/p00000.JPG")
    with pytest.raises(InputError, match="has both p00000.JPG and p00000.png"):
        run_predict(surrogate=create_encoder_spec(0), limit=1, loss=dpo.Embedding("targets"))


@pytest.mark.parametrize("crops", [0, 3])
def test_untargeted_embedding_loss_leaves_clean_embedding(crops):
    network, images = nn.Sequential(nn.BatchNorm2d(3), tiny.Net(0, 20)).eval(), PIXELS[:4] / 255
    network[0].running_mean.fill_(0.5)
    adversarial = dpo.TransferAttack(network, None, loss=dpo.Embedding(crops=crops))(images)
    assert F.cosine_similarity(network(adversarial), network(images)).max() < 0.8


def test_unlabelled_run_without_victims_takes_labels_from_surrogate():
    model = dpo.TransferAttack(create_encoder_spec(0), None, steps=1, loss="embedding")
    data, zoo = dpo.ImageData("photos", 2, labels="ignore"), dpo.Zoo(None, None)
    assert dpo.predict(model, data, zoo, output="run").summary["data"]["labels"] == "surrogate"


def test_m_attack_reaches_each_target_and_detects_changed_target():
    shutil.copytree("references/images", "targets")
    for index in range(4):
        shutil.copy(f"references/images/p{index + 1:05d}.png", f"targets/p{index:05d}.png")
    attack = dpo.Attack(dpo.Crop(), copies=1, step_size="1/255", decay=0, loss="embedding")
    options = {"surrogate": create_encoder_spec(0), "steps": 30, "epsilon": "32/255", "limit": 4, "target": "data"}
    options |= {"transform": attack.transform, "attack": attack}
    with pytest.raises(InputError, match="Set --model.loss.target_image"):
        run_predict(**options)
    assert run_predict(**options, loss=dpo.Embedding("targets", 5)).rate().hits >= 3
    shutil.copy("photos/images/p00009.png", "targets/p00000.png")
    with pytest.raises(InputError, match="transform_code"):
        run_predict(**options, loss=dpo.Embedding("targets", 5))


def test_crop_has_requested_area_and_stays_inside_image():
    ramp = (torch.arange(64) + 0.5) / 64
    images = torch.stack([ramp[:, None].expand(64, 64), ramp.expand(64, 64), torch.zeros(64, 64)])[None]
    pool = dpo.core.pool.MemoryPool(["image"], (images * 255).byte())
    crop, copies = dpo.Attack(dpo.Crop()).bind_transform([str(i) for i in range(200)], pool, torch.device("cpu"))
    crops = crop.apply_batch(images.expand(200, -1, -1, -1), crop.draw_batch(copies))
    height, width = (crops[:, axis, -2, -2].sub(crops[:, axis, 1, 1]) * 64 / 61 for axis in (0, 1))
    assert (height * width).aminmax() == pytest.approx((0.5, 0.9), abs=0.01)
    assert (width / height).log().abs().max() == pytest.approx(0.28, abs=0.02)
    assert (crops[:, 1, 0, 1:-1].diff() > 0).all()


def test_audit_attacks_through_victim_head():
    model, data = dpo.TransferAttack(create_backbone_spec(0), None, "64/255"), dpo.ImageData("photos", 4)
    run = dpo.audit(
        model, data, dpo.Zoo(test=create_encoder_spec(3, head="gallery", images="references")), output="run"
    )
    assert (run.rate("test", "clean_accuracy").rate, run.rate().rate) == (1, 1)
