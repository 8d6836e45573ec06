"""`LogitDistance` against its equation."""

import pytest
import tiny
import torch

import dpo_lightning as dpo


def test_logit_distance_first_step_follows_equation():
    model, (pixels, labels) = tiny.Net(1), tiny.create_images(5)
    images = (pixels / 255).requires_grad_()
    logits = model(images)
    (gradient,) = torch.autograd.grad(-(logits * (logits - logits.mean(1, keepdim=True)).detach()).sum(), images)
    attack = dpo.Attack(epsilon="4/255", steps=1, loss=dpo.LogitDistance())
    for goal_labels in (labels, labels * 0):
        output = attack(model, pixels, dpo.Goal(goal_labels))
        assert torch.equal(output.images, (pixels + 4 * gradient.sign()).clamp(0, 255).to(torch.uint8))
        assert (output.gradients.tolist(), output.bad_steps.tolist()) == ([1] * 5, [0] * 5)


def test_logit_distance_with_target_raises_input_error():
    pixels, labels = tiny.create_images(2)
    with pytest.raises(dpo.InputError, match="is untargeted"):
        dpo.Attack(loss=dpo.LogitDistance())(tiny.Net(), pixels, dpo.Goal(labels, 1 - labels))
