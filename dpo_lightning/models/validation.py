"""Loading and validation of a model before an attack starts."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dpo_lightning.data.dataset import ImageSet
from dpo_lightning.exceptions import InputError, format_error
from dpo_lightning.images.size import format_size, parse_size
from dpo_lightning.models.class_groups import ClassGroups
from dpo_lightning.models.classifier import ANY_BATCH_SIZE, Classifier, VictimClassifier
from dpo_lightning.models.encoders import is_declared_encoder, is_probable_embedding, remove_output_layer
from dpo_lightning.models.exported import OpaqueNetwork
from dpo_lightning.models.factory import build_network
from dpo_lightning.models.fingerprint import (
    PREPROCESSING_KEYS,
    WeightRecorder,
    create_identity_images,
    hash_tensors,
    summarize_identity,
)
from dpo_lightning.models.heads import EmbeddingHead, Head, create_head
from dpo_lightning.models.libraries import get_timm_metadata
from dpo_lightning.models.outputs import EMBEDDING_KEYS
from dpo_lightning.models.preprocessing import NetworkWithMetadata
from dpo_lightning.models.seeding import seed_global_generators
from dpo_lightning.models.spec import ModelSpec
from dpo_lightning.models.user_code import unwrap_parallel
from dpo_lightning.models.victims import create_label_probe_images, encode_labels, inspect_victim, is_cpu_only


@dataclass
class LoadedModel:
    """A validated model.

    Attributes:
        classifier: The frozen model, in eval mode.
        metadata: `weights` (a hash of the `state_dict`), `classes`, `size`, `mean`, `std`, and the keys of
            `summarize_identity`. Where they apply, also `channel_order`, `output_name`, `class_map`, and the keys of
            `inspect_victim`. `behavior` is omitted if the output is not reproducible. A model with a head has `head`,
            and `head_accuracy` if that is fitted.
        head: The head of an encoder.
    """

    classifier: Classifier
    metadata: dict[str, Any]
    head: Head | None = None


class _Probe(NamedTuple):
    """A forward pass on the identity images, the weights that it read, and the result of `inspect_victim`.

    `single_logits` are those of the first image in a batch of one, for a user-defined surrogate.
    """

    images: Tensor
    logits: Tensor
    single_logits: Tensor | None
    weights: list[Tensor]
    properties: dict[str, Any]


def _hash_weights(network: nn.Module) -> str:
    """Hash the model's files, the floating-point and quantized values of its `state_dict`, or else its `repr`."""
    if isinstance(network, OpaqueNetwork) and network.file_hash:
        return network.file_hash
    tensors = [
        value.dequantize() if value.is_quantized else value
        for value in tree_leaves(list(network.state_dict().values()))
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_quantized)
    ]
    text = "" if isinstance(network, OpaqueNetwork) else repr(network)
    return hash_tensors(tensors) if tensors else hashlib.sha256(text.encode()).hexdigest()[:16]


def _validate_logits(label: str, logits: Tensor) -> None:
    """Check the logits of a batch of two images."""
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(
            f"{label} must return logits of shape (images, classes), with 2 classes or more, "
            f"but returned {tuple(logits.shape)} for 2 images."
        )
    if not logits.isfinite().all():
        raise InputError(f"{label} returns NaN or infinity on clean images. Check its weights and std.")
    if (logits >= 0).all() and torch.allclose(logits.sum(1), torch.ones(2), atol=1e-2):
        raise InputError(f"{label} returns probabilities, not logits, which weakens the attack. Remove its softmax.")


def _validate_surrogate(label: str, images: Tensor, logits: Tensor, single_logits: Tensor) -> None:
    """Check that the `logits` of `images` have a gradient, and do not depend on the call or on the batch."""
    if single_logits.shape != logits[:1].shape:
        raise InputError(
            f"{label} returns the shape {tuple(single_logits.shape)} for 1 image. Replace squeeze() with flatten(1)."
        )
    if not (single_logits - logits[:1]).norm() <= 1e-3 * logits[:1].norm():
        raise InputError(
            f"{label} returns different logits for an image from call to call, or in another batch. "
            "Remove any dropout or batch statistics that stay active in eval mode."
        )
    # Unequal class weights keep the gradient nonzero for logits with a constant sum.
    loss = (logits * torch.arange(logits.shape[1]).cos()).sum()
    gradient = torch.autograd.grad(loss, images, allow_unused=True)[0] if loss.requires_grad else None
    if gradient is None or not gradient.nan_to_num(0, 0, 0).any():
        raise InputError(
            f"No gradient reaches the input of {label}, so it cannot be a surrogate. "
            "Remove any no_grad, detach or rounding from its forward pass."
        )


def _create_classifiers(
    spec: ModelSpec, network: nn.Module, metadata: dict[str, Any], classifier_type: type[Classifier]
) -> list[tuple[Classifier, dict[str, Any]]]:
    """Return a classifier and its preprocessing for each number of channels that `network` may take, with RGB first."""
    keys = (*PREPROCESSING_KEYS, "channels", "channel_order")
    metadata = metadata | {key: getattr(spec, key) for key in keys if getattr(spec, key) is not None}
    if missing_keys := [key for key in PREPROCESSING_KEYS if metadata.get(key) is None]:
        raise InputError(
            f"{spec.label} has no metadata for {' and '.join(missing_keys)}. Set the values that it was trained with, "
            "as in {model: ..., size: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}. "
            "For a model that takes images in [0, 1], set mean 0 and std 1."
        )
    mean, std = (np.broadcast_to(metadata[key], 3).astype(float).tolist() for key in ("mean", "std"))
    channels, is_uniform = metadata.get("channels"), len(set(mean)) == len(set(std)) == 1
    if channels == 1 and not is_uniform:
        raise InputError(f"{spec.label} takes one channel, so set one mean and one std, not {mean} and {std}.")
    input_channels = [layer.in_channels for layer in network.modules() if isinstance(layer, nn.Conv2d)][:1]
    head_widths = [layer.out_features for layer in network.modules() if isinstance(layer, nn.Linear)][-1:]
    size, candidates = parse_size(f"The size of {spec.label}", metadata["size"]), []
    for count in [channels] if channels else [3, 1] if is_uniform and input_channels != [3] else [3]:
        preprocessing: dict[str, Any] = {"size": size, "mean": mean[:count], "std": std[:count]}
        preprocessing |= {"channel_order": "bgr"} if metadata.get("channel_order") == "bgr" else {}
        classifier = classifier_type(network, **preprocessing)
        classifier.output_name, classifier.output_count = spec.output_name, spec.classes or max(head_widths, default=0)
        classifier.preferred_names = EMBEDDING_KEYS if spec.head else ()
        classifier.class_groups = spec.class_map and ClassGroups(spec.class_map)
        if isinstance(classifier, VictimClassifier):
            classifier.batch_sizes = metadata.get("batch_sizes", ANY_BATCH_SIZE)
        candidates.append((classifier, preprocessing))
    return candidates


def wrap_module(spec: ModelSpec, shape: tuple[int, int]) -> Classifier:
    """Put the preprocessing of `spec` around its `nn.Module`, which is neither copied, changed nor called.

    Without any preprocessing in the spec or in a `pretrained_cfg`, the module gets images in [0, 1] of `shape`.
    """
    assert isinstance(spec.model, nn.Module)
    if is_declared_encoder(network := unwrap_parallel(spec.model)) and not (spec.classes or spec.head):
        raise InputError(
            f"{spec.label} has no classifier and returns an embedding. Set its `head`, or the loss Embedding."
        )
    defaults = {"size": list(shape)} | ({"mean": 0, "std": 1} if spec.mean is spec.std is None else {})
    classifier = _create_classifiers(spec, network, get_timm_metadata(network) or defaults, Classifier)[0][0]
    classifier.head = EmbeddingHead() if spec.head else None
    return classifier


def _probe_classifier(spec: ModelSpec, classifier: Classifier, examples: Tensor) -> _Probe:
    """Inspect a victim of unknown behavior on `examples`, and record one forward pass on the identity images."""
    images, properties = create_identity_images(), {}
    needs_gradient = spec.is_user_defined and not isinstance(classifier, VictimClassifier)
    if isinstance(classifier, VictimClassifier) and (spec.is_user_defined or spec.output):
        properties = inspect_victim(spec, classifier, torch.stack([examples[0], examples[-1].flip(2)]).cpu())
    if "randomized" in properties:  # Each device type draws other numbers from the same seed.
        classifier.cpu()
    images = create_label_probe_images(images) if properties.get("output") == "labels" else images
    images.requires_grad_(needs_gradient)
    with torch.set_grad_enabled(needs_gradient), seed_global_generators("probe"), WeightRecorder(images) as recorder:
        logits = classifier.compute_logits(images).cpu()
    if logits.ndim == 2 and len(logits) != len(images):  # A greyscale model's `view` splits the channels.
        raise ValueError(f"It returned {len(logits)} rows for {len(images)} images.")
    single_logits = classifier.compute_logits(images[:1].detach()).cpu() if needs_gradient else None
    return _Probe(images, logits, single_logits, recorder.weights, properties)


def _select_channels(
    spec: ModelSpec, candidates: list[tuple[Classifier, dict[str, Any]]], examples: Tensor
) -> tuple[Classifier, dict[str, Any], _Probe]:
    """Return the first of `candidates` that runs on the device of `examples`, frozen, with its probe."""
    errors = []
    for classifier, preprocessing in candidates:
        with suppress(NotImplementedError):  # The module of a `torch.export` program keeps the mode of its export.
            classifier.eval()
        classifier.requires_grad_(False).to(examples.device)
        try:
            return classifier, preprocessing, _probe_classifier(spec, classifier, examples)
        except Exception as error:  # noqa: BLE001  # User code can raise any exception.
            errors.append(error)
    # An `InputError` is about the output, so the model has accepted that input.
    if output_error := next((error for error in errors if isinstance(error, InputError)), None):
        raise InputError(f"{spec.label} has an invalid output: {output_error}.") from output_error
    colors = " and ".join("RGB" if len(classifier.mean) == 3 else "greyscale" for classifier, _ in candidates)
    raise InputError(
        f"{spec.label} failed on {colors} images of {format_size(candidates[0][0].size)} pixels. Check its `size` and "
        f"`channels`, and that it keeps its tensors on the device of its input, which is {examples.device}. "
        f"{type(errors[0]).__name__}: {format_error(errors[0])}"
    ) from errors[0]


def _describe_classes(spec: ModelSpec, output_count: int) -> dict[str, Any]:
    """Check the number of outputs, and return the metadata of the classes after any class map."""
    if spec.classes not in (None, output_count) and not spec.head:
        raise InputError(
            f"{spec.label} has {output_count} outputs, not {spec.classes}. Check `classes` and `checkpoint`."
        )
    if spec.class_map is None:
        return {"classes": output_count}
    if (index := max(map(max, spec.class_map))) >= output_count:
        raise InputError(f"class_map has the index {index}, but {spec.label} has {output_count} outputs, from 0.")
    return {"classes": len(spec.class_map), "class_map": spec.class_map, "outputs": output_count}


def _attach_head(spec: ModelSpec, classifier: Classifier, probe: _Probe, known_metadata: dict[str, Any]) -> Head | None:
    """Give `classifier` the head of `spec`. A surrogate that is an encoder without one keeps its embedding.

    Raises:
        InputError: If the head cannot be created, or a victim would return an embedding.
    """
    is_declared = is_declared_encoder(classifier.network) and not spec.classes
    is_inferred = spec.is_user_defined and not (spec.classes or spec.output or "output" in probe.properties)
    is_encoder = is_declared or (
        is_inferred and is_probable_embedding(probe.logits, classifier.output_name, probe.weights)
    )
    if not spec.head and not is_encoder:
        return None
    if spec.head in (None, "embedding") and isinstance(classifier, VictimClassifier):
        raise InputError(
            f"{spec.label} has no classifier and returns an embedding. Set its `head` to fit, prompts or gallery."
            + ("" if is_declared or spec.head else " If it does return logits, set its `classes`.")
        )
    if spec.head in (None, "embedding") and spec.class_map:
        raise InputError(f"{spec.label} returns an embedding, which has no classes for class_map. Remove class_map.")
    if probe.logits.ndim != 2:
        raise InputError(
            f"{spec.label} must return embeddings of shape (images, width), not {tuple(probe.logits.shape)}."
        )
    # A user's module is the encoder as it is, unless the run replaces its classes.
    if not is_encoder and (not spec.is_user_defined or isinstance(spec.images, ImageSet)):
        remove_output_layer(classifier, probe.images.detach())
    try:
        head = create_head(spec, classifier, known_metadata.get("encode_texts"))
    except (InputError, OSError, ImportError) as error:  # A tokenizer may lack its files or its library.
        raise InputError(f"{spec.label} cannot get its head: {str(error).rstrip('.')}.") from error
    classifier.head = head.module.to(classifier.mean.device).eval()
    return head


@torch.inference_mode(False)
def load_model(
    spec: ModelSpec,
    examples: Tensor,
    gradient: bool = False,
    build: Callable[[ModelSpec], NetworkWithMetadata] = build_network,
) -> LoadedModel:
    """Build a model, load its weights, and validate it on the device where it will run.

    Args:
        spec: The model. An `nn.Module` is copied, and never modified.
        examples: Images in [0, 1], (B, 3, H, W), on the device to load onto, where TF32 must be disabled. A victim
            that is opaque, quantized or randomized is returned on the CPU.
        gradient: Whether the model is a surrogate, which needs deterministic logits with a gradient.
        build: Returns the network of a spec.

    Raises:
        InputError: If the model cannot be built, its preprocessing is unknown, or its output is invalid.
    """
    network, known_metadata = build(spec)
    if isinstance(network, OpaqueNetwork):
        if gradient:
            raise InputError(f"A surrogate must be an nn.Module, and {spec.label} is not. Use it in a zoo.")
        if not network.file_hash:  # A callable does its own preprocessing.
            known_metadata = {"size": list(examples.shape[2:]), "mean": 0, "std": 1, "channels": 3}
    candidates = _create_classifiers(spec, network, known_metadata, Classifier if gradient else VictimClassifier)
    weight_hash, examples = _hash_weights(network), examples.cpu() if is_cpu_only(network) else examples
    with torch.autocast(examples.device.type, enabled=False), seed_global_generators("load"):
        classifier, preprocessing, probe = _select_channels(spec, candidates, examples)
        if head := _attach_head(spec, classifier, probe, known_metadata):
            probe = _probe_classifier(spec, classifier, examples)
    images, logits, single_logits, weights, properties = probe
    if not head and (gradient or not (spec.is_user_defined or spec.output)):
        _validate_logits(spec.label, logits)
    if single_logits is not None:
        _validate_surrogate(spec.label, images, logits, single_logits)
    metadata = {"weights": weight_hash, **_describe_classes(spec, logits.shape[1]), **preprocessing, **properties}
    metadata |= head.metadata if head else {}
    if classifier.output_name is not None and spec.is_user_defined:
        metadata["output_name"] = classifier.output_name
    logits = ClassGroups(spec.class_map)(logits) if spec.class_map else logits
    metadata |= summarize_identity(encode_labels(logits) if properties.get("output") == "labels" else logits, weights)
    if properties.get("randomized") == "unseeded":
        del metadata["behavior"]
    return LoadedModel(classifier, metadata, head)
