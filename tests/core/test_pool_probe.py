"""`reads_other_images`, for built-in components and for the ways in which a user's can read them."""

import pytest
import torch
from core_utils import Gain, PerCopyTransform, create_resnet
from tiny import create_images

import dpo_lightning as dpo
from dpo_lightning.core.pool_probe import reads_other_images

MODEL, (PIXELS, _) = create_resnet(), create_images(1)


def draw_partner(copy):
    return copy.pool.get_image(copy.rng.choice(copy.pool.sorted_ids)) / 255


class MixInHelper(dpo.ImageTransform):
    def draw(self, copy):
        return draw_partner(copy)

    def apply_one(self, image, draw):
        return image + 0.1 * draw


class MixRarely(MixInHelper):
    def draw(self, copy):
        return copy.pool.get_image(copy.pool.sorted_ids[0]) / 255 if copy.step == 7 else 0


class WrappedAdmix(dpo.Transform):
    member = dpo.Admix()

    def draw(self, copy):
        return self.member.draw(copy)

    def apply(self, images, draws):
        return self.member.apply(images, draws)


class OwnFeatures(dpo.Loss):
    feature_layers, shift = ("layer1",), 0

    def compute_reference(self, batch):
        return batch.compute_features(batch.images)[0].roll(self.shift, 0)

    def compute_loss(self, output, goal, reference):
        return -(output.features[0] * reference).flatten(1).sum(1)


class NeighborFeatures(OwnFeatures):
    shift = 1


class Invert(dpo.BaseAttack):
    def perturb(self, model, images, goal):
        return 1 - images

    def count_gradients(self, member_count):
        return 0


class TowardBatchMean(Invert):
    def perturb(self, model, images, goal):
        return images.mean(0).expand_as(images)


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        (dpo.Attack(dpo.Chain([dpo.PatchOut(), dpo.BSR()]), refinements=[dpo.SGM()]), False),
        (dpo.Attack(dpo.Chain([dpo.OneOf([dpo.BSR(), dpo.Admix()])])), True),
        (dpo.Attack(refinements=[dpo.CFM()]), True),
    ],
)
def test_built_in_attack_needs_no_pass(attack, expected):
    assert reads_other_images(attack, lambda images: pytest.fail("the model ran"), PIXELS) == expected


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        (dpo.Attack(dpo.Chain([dpo.PatchOut(), Gain(), PerCopyTransform()]), update_rule=dpo.PGN()), False),
        (dpo.Attack(MixInHelper()), True),
        (dpo.Attack(MixRarely()), True),
        (dpo.Attack(WrappedAdmix()), True),
        (dpo.Attack(loss=OwnFeatures()), False),
        (dpo.Attack(loss=NeighborFeatures()), True),
        (Invert(), False),
        (TowardBatchMean(), True),
    ],
    ids=lambda value: value.describe() if isinstance(value, dpo.BaseAttack) else None,
)
def test_user_attack_reads_other_images(attack, expected):
    with torch.inference_mode():
        assert reads_other_images(attack, MODEL, PIXELS, is_targeted=True) == expected
