"""Heads that make an encoder a classifier: a fitted linear layer, text prompts, or a gallery of reference images."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpo_lightning.core.chunking import Chunker
from dpo_lightning.core.pixels import to_unit_range
from dpo_lightning.data.class_map import ClassMap, get_imagenet_names
from dpo_lightning.data.dataset import ImageSet, infer_image_size, load_image_files
from dpo_lightning.data.labels import is_near_chance, validate_class_range
from dpo_lightning.data.sources import list_source
from dpo_lightning.exceptions import InputError, format_count
from dpo_lightning.images.size import Size, get_shape
from dpo_lightning.models.classifier import Classifier

if TYPE_CHECKING:
    from dpo_lightning.models.spec import ModelSpec

HEAD_KINDS = ("fit", "prompts", "gallery", "embedding")
DEFAULT_TEMPLATE = "a photo of a {}."
MIN_CLASS_IMAGES = 3
"""The number of images that a fitted head needs of each class."""
MAX_CLASS_IMAGES = 100
"""The number of a run's images of each class on which the surrogate's head is fitted."""
RIDGE_PENALTY = 1.0
"""For embeddings of total variance 1. It is constant, so the head is a continuous function of the embeddings."""
MEAN_LOGIT_GAP = 8.0
"""A fitted head's mean lead of the label's logit over the others, near that of the classifiers that losses suit."""
GALLERY_SCALE = 20.0
"""A gallery's logit is this multiple of a cosine."""


class HeadError(InputError):
    """The images do not suffice for a head. The message is a clause."""


class LinearHead(nn.Module):
    """An affine map of embeddings. It is no `nn.Linear`, which refinements would count as a layer of the encoder."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(weight.float()), nn.Buffer(bias.float())

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map (B, width) to logits, (B, classes)."""
        return F.linear(embeddings, self.weight, self.bias)


class CosineHead(nn.Module):
    """Scores a class by its nearest row of `references`, (R, width), whose classes are `labels`, (R,)."""

    def __init__(self, references: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.references, self.labels, self.class_count = nn.Buffer(references), nn.Buffer(labels), int(labels.max()) + 1

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map (B, width) to logits, (B, classes): the largest cosine, times the references' length."""
        scores = F.normalize(embeddings) @ self.references.T
        logits = scores.new_full((len(scores), self.class_count), -torch.inf)
        return logits.scatter_reduce(1, self.labels.expand_as(scores), scores, "amax")


class EmbeddingHead(nn.Module):
    """Normalizes embeddings, and adds `padding` zeros before and after each.

    The members of an ensemble fill disjoint columns, so the cosine of their means is the mean of their cosines.
    """

    def __init__(self, padding: tuple[int, int] = (0, 0)) -> None:
        super().__init__()
        self.padding = padding

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map (B, width) to unit vectors."""
        return F.pad(F.normalize(embeddings), self.padding)


@dataclass
class Head:
    """A head's `module`, its entries of the model's `metadata`, and a function that lists its images' digests."""

    module: nn.Module
    metadata: dict[str, Any]
    list_digests: Callable[[Size], Collection[str]] = lambda _: ()
    _digests: dict[tuple[int, int], frozenset[str]] = field(default_factory=dict)

    def validate_unseen(self, name: str, ids: Sequence[str], digests: Sequence[str], shape: Sequence[int]) -> None:
        """Raise `InputError` if an image to score has the pixels of one of the head's, when that is read at `shape`."""
        if (key := (shape[0], shape[1])) not in self._digests:
            self._digests[key] = frozenset(self.list_digests(list(key)))
        if seen := [image_id for image_id, digest in zip(ids, digests, strict=True) if digest in self._digests[key]]:
            raise InputError(
                f"The head of {name} has seen {format_count(len(seen), 'image')} on which it would be scored, such as "
                f"{', '.join(seen[:3])}. Remove them from its `images` or from --data.source."
            )


def _validate_class_sizes(labels: Sequence[int], class_count: int, minimum: int, names: Sequence[str]) -> None:
    counts = Counter(labels)
    if counts[label := min(range(max(2, class_count)), key=counts.__getitem__)] < minimum:
        name = names[label] if label < len(names) else label
        raise HeadError(f"the class {name} has {format_count(counts[label], 'image')}, and needs {minimum} or more")


def select_head_images(images: ImageSet, class_count: int) -> ImageSet:
    """Return the images of a run on which the attacker fits a head: the first distinct ones of each class, by ID.

    A search's held-out images are omitted.

    Raises:
        HeadError: If there are too few.
    """
    if not images.labels:
        raise HeadError("the images have no labels")
    validate_class_range("label", images.labels, images.ids, class_count)
    indices_by_class: dict[int, dict[str, int]] = {label: {} for label in images.labels}
    for index in (images.indices[image_id] for image_id in sorted(images.tuning_ids or images.ids)):
        if len(indices := indices_by_class[images.labels[index]]) < MAX_CLASS_IMAGES:
            indices.setdefault(images.digests[index], index)
    subset = images.select_images([index for indices in indices_by_class.values() for index in indices.values()])
    _validate_class_sizes(subset.labels or [], class_count, MIN_CLASS_IMAGES, images.class_names)
    return subset


def _load_images(spec: ModelSpec, size: Size) -> tuple[ImageSet, Callable[[Size], Collection[str]]]:
    """Read the `images` of `spec` as a run would for a model of `size`. Returns them, and `Head.list_digests`."""
    if isinstance(spec.images, ImageSet):
        return spec.images, lambda _: ()
    if spec.images is None:
        raise InputError("it has no `images`. Set them to a directory of labelled images on which it is not scored")
    classes = ClassMap(spec.class_names)
    entries = list_source(str(spec.images), classes).entries
    images = load_image_files(entries, infer_image_size(entries, size))
    if not images.labels:
        raise InputError(f"{spec.images} has no labels. Give each class a subdirectory, or add labels.csv")
    class_count = classes.count or max(images.labels) + 1
    validate_class_range("label", images.labels, images.ids, class_count)
    _validate_class_sizes(images.labels, class_count, MIN_CLASS_IMAGES if spec.head == "fit" else 1, classes.names)
    return images, lambda size: (images if get_shape(size) == images.shape else load_image_files(entries, size)).digests


def fit_linear_head(embeddings: Tensor, labels: Tensor) -> tuple[LinearHead, Tensor]:
    """Fit a ridge regression of one-hot `labels`, (N,), on `embeddings`, (N, width). It has a closed form.

    Returns:
        The head, and each image's prediction by the head that is fitted on all the others, (N,).
    """
    from sklearn.linear_model import RidgeCV  # Only a fit should pay for this import.

    embeddings, targets = embeddings.double(), F.one_hot(labels).double()
    penalty = RIDGE_PENALTY * max(float(embeddings.var(0).sum()), 1e-12)
    ridge = RidgeCV([penalty], scoring="neg_mean_squared_error", store_cv_results=True).fit(
        embeddings.numpy(), targets.numpy()
    )
    weight, bias = torch.tensor(ridge.coef_), torch.tensor(ridge.intercept_)
    scores = F.linear(embeddings, weight, bias)
    gap = float((scores * (targets - (1 - targets) / (len(bias) - 1))).sum(1).mean())
    scale = MEAN_LOGIT_GAP / max(gap, 1e-3)
    return LinearHead(scale * weight, scale * bias), torch.tensor(ridge.cv_results_[..., 0]).argmax(1)


def _describe_head(kind: str, content: Sequence[Any], **entries: Any) -> dict[str, Any]:
    return {"head": {"kind": kind, **entries, "fingerprint": hashlib.sha256(repr(content).encode()).hexdigest()[:16]}}


def _create_image_head(spec: ModelSpec, encoder: Classifier) -> Head:
    images, list_digests = _load_images(spec, encoder.size)
    # The head depends on neither the names nor the order of the files, and no duplicate inflates its accuracy.
    indices = dict(sorted((pair, i) for i, pair in enumerate(zip(images.labels or [], images.digests, strict=True))))
    rows, labels = list(indices.values()), torch.tensor([label for label, _ in indices])

    def embed_images(span: range) -> Tensor:
        return encoder.compute_values(to_unit_range(images.get_images(rows[span.start : span.stop]))).float().cpu()

    embeddings = torch.cat(list(Chunker.for_device(encoder.mean.device).map(embed_images, len(rows))))
    if not embeddings.isfinite().all():
        raise InputError("its embeddings have NaN or infinity. Check its weights and std")
    metadata = _describe_head(str(spec.head), list(indices), images=len(rows))
    if spec.head == "gallery":
        return Head(CosineHead(GALLERY_SCALE * F.normalize(embeddings), labels), metadata, list_digests)
    module, predictions = fit_linear_head(embeddings, labels)
    is_uninformative = is_near_chance(predictions, labels, len(module.bias))
    metadata["head_accuracy"] = {"correct": int((predictions == labels).sum()), "near_chance": is_uninformative}
    return Head(module, metadata, list_digests)


@torch.no_grad()
def create_head(spec: ModelSpec, encoder: Classifier, encode_texts: Callable[[list[str]], Tensor] | None) -> Head:
    """Create the head of `spec`. Without one, the head only normalizes the embeddings.

    Raises:
        InputError: If the head's images or texts are missing or invalid. The message is a clause.
    """
    if spec.head in ("fit", "gallery"):
        return _create_image_head(spec, encoder)
    if spec.head != "prompts":
        return Head(EmbeddingHead(), {"head": {"kind": "embedding"}})
    if encode_texts is None:
        raise InputError("it has no text tower. Use CLIP or SigLIP by a name that starts with hf:, or another head")
    texts = [
        (spec.template or DEFAULT_TEMPLATE).replace("{}", name) for name in spec.class_names or get_imagenet_names()
    ]
    return Head(CosineHead(encode_texts(texts), torch.arange(len(texts))), _describe_head("prompts", texts))
