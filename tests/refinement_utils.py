"""Small ResNets and ViTs of both libraries, and the gradient of a refined model."""

from functools import cache, partial
from itertools import batched

import timm
import torch
import torchvision
from core_utils import create_generator, create_ids, create_pool, create_random_pixels
from torch import nn

from dpo_lightning.core.attack import Attack
from dpo_lightning.core.chunking import Chunker
from dpo_lightning.core.goal import Goal
from dpo_lightning.core.gradient import compute_gradient
from dpo_lightning.core.refinements.scaling import Scaling, ScalingLayer
from dpo_lightning.models.classifier import Classifier

SIDE, CLASSES, DEPTHS = 32, 5, [2, 1, 2, 1]
PIXELS, IDS, POOL = create_random_pixels(3, (SIDE, SIDE)), create_ids(3), create_pool(5, (SIDE, SIDE))
IMAGES, GOAL = PIXELS / 255, Goal(torch.tensor([0, 1, 2]))

_timm_resnet = partial(timm.models.ResNet, layers=DEPTHS, channels=(8, 8, 16, 16))
_torchvision_resnet = partial(torchvision.models.ResNet, layers=DEPTHS)
RESNETS = {
    "timm_basic": partial(_timm_resnet, timm.models.resnet.BasicBlock),
    "timm_bottleneck": partial(_timm_resnet, timm.models.resnet.Bottleneck),
    "torchvision_basic": partial(_torchvision_resnet, torchvision.models.resnet.BasicBlock),
    "torchvision_resnext": partial(
        _torchvision_resnet, torchvision.models.resnet.Bottleneck, groups=2, width_per_group=4
    ),
}
VITS = {
    "timm_vit": partial(timm.models.VisionTransformer, SIDE, 8, embed_dim=16, depth=3, num_heads=2),
    "torchvision_vit": partial(torchvision.models.VisionTransformer, SIDE, 8, 3, 2, 16, 32),
}
SWINS = {
    "timm_swin": partial(
        timm.models.SwinTransformer, SIDE, 2, embed_dim=8, depths=(2, 2, 2), num_heads=(1, 2, 2), window_size=4
    ),
}


def randomize_classifier(network):
    """Give every layer an effect: the libraries initialize some heads and norms to zero."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.weight, layer.running_var):
                nn.init.uniform_(values, 0.7, 1.3)
            for values in (layer.bias, layer.running_mean):
                nn.init.normal_(values, std=0.1)
        elif isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
    return Classifier(network, SIDE, [0.5] * 3, [0.25] * 3).eval()


@cache
def get_classifier(name):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return randomize_classifier((RESNETS | VITS | SWINS)[name](num_classes=CLASSES))


def refine_classifier(model, refinements, **options):
    return Attack(refinements=refinements, **options).refine_model(model, IMAGES[:2])


def create_objective(refined, refinements, **options):
    return Attack(refinements=refinements, **options).create_step(refined, PIXELS, GOAL, IDS, POOL)[0].objective


def compute_refined_gradient(refined, refinements, images=IMAGES, state=(), **options):
    """Return the `Gradient` of the first step for a model that is already refined."""
    return compute_gradient(create_objective(refined, refinements, **options), images, list(state), 1, Chunker(3))


def assert_close_rows(actual, expected, tolerance=1e-4):
    errors = (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert (errors <= tolerance).all(), errors


class FixedScaling(ScalingLayer):
    def __init__(self, channels, seed, is_gradient_only):
        super().__init__()
        self.is_gradient_only = is_gradient_only
        self.register_buffer("factors", 0.5 + torch.rand(channels, 1, 1, generator=create_generator(seed)))

    def create_scaling(self):
        return Scaling(self.factors)


class ScaledBlocks(nn.Module):
    """Two residual blocks, with a scaling layer at each position that joined convolutions can absorb."""

    def __init__(self, channels, is_forward_scaled):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 1, bias=False) for _ in range(4))
        for seed, conv in enumerate(self.convs):
            nn.init.normal_(conv.weight.requires_grad_(False), std=channels**-0.5, generator=create_generator(seed))
        is_gradient_only = [not is_forward_scaled, True, not is_forward_scaled, not is_forward_scaled]
        self.scalings = nn.ModuleList(FixedScaling(channels, *pair) for pair in enumerate(is_gradient_only))

    def forward(self, x):
        before_relu, after_relu, on_branch, on_shortcut = self.scalings
        for first, second in batched(self.convs, 2):
            x = torch.relu(on_branch(second(after_relu(torch.relu(before_relu(first(x)))))) + on_shortcut(x))
        return x
