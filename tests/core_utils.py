"""Fixtures and helpers for the tests of `core` and `acceleration`."""

import inspect
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from scipy.stats import kstest
from tiny import CLASSES, SIZE, Net
from torch.utils._pytree import tree_map

from dpo_lightning.core import transforms as t
from dpo_lightning.core.component import BindContext
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.pool import MemoryPool, ResidentPool
from dpo_lightning.core.transforms import ImageTransform, Range, stm
from dpo_lightning.core.transforms.style_network import StyleNetwork
from dpo_lightning.models.classifier import Classifier
from dpo_lightning.tuning import TrialCache

EPSILON = 16 / 255


def create_generator(seed):
    return torch.Generator().manual_seed(seed)


def create_random_pixels(count, size=(SIZE, SIZE), seed=0):
    return torch.randint(256, (count, 3, *size), dtype=torch.uint8, generator=create_generator(seed))


def create_random_images(count, size=(SIZE, SIZE), seed=0):
    return torch.rand(count, 3, *size, generator=create_generator(seed))


def create_ids(count):
    return [f"p{i}" for i in range(count)]


def create_pool(count, size=(SIZE, SIZE)):
    return MemoryPool(create_ids(count), create_random_pixels(count, size, seed=99))


def create_copies(count, size=(SIZE, SIZE), *, seed=0, image="p0", step=0, pool=None, epsilon=EPSILON, device="cpu"):
    """Create all copies of one image at one step."""
    pool = ResidentPool(pool or create_pool(6, size), torch.device(device))
    first = CopyBatch.from_ids([image], seed, count, size, epsilon, pool)
    index = torch.arange(count, device=device)
    return replace(first[index * 0], step=index * 0 + step, index=index)


def bind_and_draw(transform, copies, reuse_graph=False):
    """Return the bound transform's `apply_batch` and its draws."""
    bound = transform.bind(BindContext(copies.size, copies.host.pool, reuse_graph))
    return bound.apply_batch, bound.draw_batch(replace(copies))


def draw_copies(transform, count, size=(SIZE, SIZE), **key):
    return bind_and_draw(transform, create_copies(count, size, **key))[1]


def transform_images(transform, images, **key):
    """Transform each of `images` as one copy."""
    copies = create_copies(len(images), tuple(images.shape[2:]), device=images.device, **key)
    apply_batch, draws = bind_and_draw(transform, copies)
    return apply_batch(images, draws)


def with_grid_values(component, index):
    """Return `component` with each tunable parameter, its members' too, at `index` of its grid."""
    values = {name: bounds.grid[index] for name, bounds in component.ranges.items()}
    if isinstance(component, t.Chain | t.OneOf):
        values["members"] = [with_grid_values(member, index) for member in component.members]
    return component.with_values(values)


def create_trial_cache(compute_scores, order):
    """Create a cache whose objective calls `compute_scores(point, indices)` for each job."""
    return TrialCache(lambda jobs: [compute_scores(*job) for job in jobs], order)


def get_row(draws, index):
    return tree_map(lambda tensor: tensor[index], draws)


def follows_distribution(values, distribution):
    return kstest(np.ravel(values), distribution.cdf).pvalue > 0.001


def create_classifier(seed=0):
    return Classifier(Net(seed), SIZE, [0.5] * 3, [0.25] * 3).eval().requires_grad_(False)


def run_per_row(model):
    """Run `model` without the rounding that a batched product adds, so that results compare exactly."""
    return lambda images: torch.cat([model(image[None].contiguous()) for image in images])


def write_stm_checkpoints(directory, seed=0):
    """Write the two checkpoints in their published layout, with random weights."""
    directory.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        state, root, mean = StyleNetwork().state_dict(), torch.randn(100, 100).double() / 20, torch.randn(100)
    torch.save({"state_dict_ghiasi": state}, directory / stm.NETWORK)
    covariance = root @ root.T + torch.eye(100) / 10
    torch.save({"pbn_embedding_mean": mean, "pbn_embedding_covariance": covariance}, directory / stm.STYLES)
    return directory


@dataclass(frozen=True)
class PerCopyTransform(ImageTransform):
    """A per-copy transform, as a user writes one."""

    amount: float = 0.5
    ranges = {"amount": Range(0.1, 0.9, 0.2, limits=(0, 1))}

    def draw(self, copy):
        return self.amount * copy.rng.random()

    def apply_one(self, image, draw):
        return image.lerp(F.avg_pool2d(image, 3, 1, 1), draw)


@dataclass(frozen=True)
class Gain(t.BatchTransform):
    """A batched transform, as a user writes one."""

    amount: float = 0.5
    ranges = {"amount": Range(0.1, 0.9, 0.2, limits=(0, 1))}

    def draw_batch(self, copies):
        return 1 - self.amount * copies.rng.uniform(3, 1, 1)

    def apply_batch(self, images, draws):
        return images * draws


BATCHED_TRANSFORMS = {
    name: cls()
    for name in t.__all__
    if issubclass(cls := getattr(t, name), t.Transform)
    and not inspect.isabstract(cls)
    and name not in ("Chain", "OneOf")
} | {
    "BSR-blocks": t.BSR(geometry="blocks"),
    "Chain": t.Chain([t.Rotation(), t.Noise(), t.BSR()]),
    "OneOf": t.OneOf([t.SIA(), t.Noise(), t.Chain([t.DeCoWA(), t.Zoom()])]),
    "user-batched": Gain(),
}
"""Every built-in transform at its defaults, and some variants. STM needs `add_stm_weights`."""


def add_stm_weights(transform, tmp_path_factory):
    """Return STM with random checkpoints, or any other transform unchanged."""
    if not isinstance(transform, t.STM):
        return transform
    directory = tmp_path_factory.getbasetemp() / "stm-weights"
    return t.STM(weights=str(directory if directory.exists() else write_stm_checkpoints(directory)))


class ConvGraph(torch.nn.Module):
    """Each convolution reads an earlier value, and may add another. Some values are also added to the output."""

    def __init__(self, topology, channels=4):
        super().__init__()
        self.topology = topology
        self.convs = torch.nn.ModuleList(torch.nn.Conv2d(channels, channels, 3, padding=1) for _ in topology)
        for seed, weight in enumerate(self.parameters()):
            torch.nn.init.normal_(weight, std=0.4 / channels**0.5, generator=create_generator(seed))

    def forward(self, x):
        values, extra_outputs = [x], []
        for conv, (source, residual, relu, is_output) in zip(self.convs, self.topology, strict=True):
            y = conv(values[-1 - source % len(values)])
            y = y if residual is None else y + values[-1 - residual % len(values)]
            values.append(torch.relu(y) if relu else y)
            if is_output:
                extra_outputs.append(values[-1])
        return sum(extra_outputs, values[-1])


USUALLY_TRUE, USUALLY_FALSE = (st.sampled_from([value] * 3 + [not value]) for value in (True, False))
TOPOLOGIES = st.lists(
    st.tuples(st.integers(0, 2), st.none() | st.integers(0, 3), USUALLY_TRUE, USUALLY_FALSE), min_size=1, max_size=6
)


def create_resnet(seed=0):
    """A narrow timm ResNet for the tiny images."""
    from timm.models.resnet import BasicBlock, ResNet

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        options = {"channels": (8, 8, 8, 8), "stem_type": "deep", "stem_width": 4, "zero_init_last": False}
        return ResNet(BasicBlock, (1, 2, 2, 2), CLASSES, **options).eval()


def create_vit(seed=0):
    """A narrow timm ViT for the tiny images, with weights large enough for its attention to matter."""
    from timm.models.vision_transformer import VisionTransformer

    network = VisionTransformer(SIZE, 4, num_classes=CLASSES, embed_dim=8, depth=3, num_heads=2)
    for index, weight in enumerate(network.parameters()):
        torch.nn.init.normal_(weight, round(weight.mean().item()), 0.3, create_generator(100 * seed + index))
    return network.eval()
