"""The table of model loaders, and the construction of networks with their preprocessing metadata."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import timm
import torch

from dpo_lightning.exceptions import InputError, format_error
from dpo_lightning.images.size import Size, parse_size
from dpo_lightning.models import exported, libraries, user_code
from dpo_lightning.models.preprocessing import NetworkWithMetadata

if TYPE_CHECKING:
    from dpo_lightning.models.spec import ModelSpec


class Loader(NamedTuple):
    """One source of models.

    Attributes:
        pattern: A regular expression that matches the start of the names of its models.
        kind: Whether a model's architecture comes from a `library`, a `file` or the user's `code`.
        load: Returns the network with its weights, given the spec and the model's name without the table's key.
        hint: What to check if `load` fails.
        pin_weights: Rewrites a model's name so that it refers to the same weights in every release.
    """

    pattern: str
    kind: Literal["library", "file", "code"]
    load: Callable[[ModelSpec, str], NetworkWithMetadata]
    hint: str = "Check the name and the connection, or set a local checkpoint."
    pin_weights: Callable[[ModelSpec], str] = lambda spec: str(spec.model)


LOADERS = {
    "onnx": Loader(
        r"(?i).+\.onnx$", "file", exported.load_onnx, "Check that it is complete, with any external data beside it."
    ),
    "export": Loader(
        r"(?i).+\.pt2$", "file", exported.load_program, "Check that a compatible torch.export.save wrote it."
    ),
    "timm": Loader(
        "local-dir:|hf-hub:",
        "library",
        libraries.load_timm,
        pin_weights=lambda spec: str(spec.model) if spec.checkpoint else libraries.pin_timm_tag(str(spec.model)),
    ),
    "torchvision": Loader(
        "torchvision:",
        "library",
        libraries.load_torchvision,
        pin_weights=lambda spec: libraries.pin_torchvision_version(str(spec.model)),
    ),
    "hf": Loader("hf:", "library", libraries.load_huggingface),
    "robustbench": Loader(
        "robustbench:", "library", libraries.load_robustbench, "Check the name, and its file in the cache directory."
    ),
    "import": Loader("", "code", user_code.load_import_path, "Check its code and its `args`."),
    "object": Loader("", "code", user_code.load_object, "It must support copy.deepcopy. Otherwise use an import path."),
}
"""The loaders by library, in order of precedence."""


def find_library(model: object) -> str:
    """Return the key of the loader for a model's name or object."""
    if not isinstance(model, str):
        return "object"
    library = next(key for key, loader in LOADERS.items() if re.match(loader.pattern, model))
    return "timm" if library == "import" and ":" not in model and timm.is_model(model) else library


@torch.inference_mode(False)
def build_network(spec: ModelSpec) -> NetworkWithMetadata:
    """Build the network of `spec` on the CPU in float32, with its weights, and keep the global RNG state.

    Raises:
        InputError: If the model is unknown, cannot be downloaded or built, or would have random weights.
    """
    loader, name = LOADERS[spec.library], spec.model if isinstance(spec.model, str) else ""
    try:
        with torch.random.fork_rng(devices=[]):
            network, metadata = loader.load(spec, name.removeprefix(f"{spec.library}:"))
    except InputError:
        raise
    except Exception as error:  # The exception type depends on the library and its HTTP client.
        raise InputError(f"Could not load {spec.label}: {format_error(error)}\n{loader.hint}") from error
    if spec.checkpoint and isinstance(network, exported.OpaqueNetwork):
        raise InputError(f"{spec.label} is not an nn.Module, so it cannot load a checkpoint. Remove `checkpoint`.")
    return network.float().cpu(), metadata


class NetworkCache:
    """Networks that were built to read their input size, and are kept until they are validated."""

    def __init__(self) -> None:
        self._networks: list[tuple[ModelSpec, NetworkWithMetadata]] = []
        self._sizes: list[tuple[ModelSpec, Size | None]] = []

    def pop_network(self, spec: ModelSpec) -> NetworkWithMetadata:
        """Remove and return the network of `spec`, or build it if the cache has none."""
        specs, spec = [cached_spec for cached_spec, _ in self._networks], replace(spec, defence=None, class_names=None)
        return self._networks.pop(specs.index(spec))[1] if spec in specs else build_network(spec)

    def _find_size(self, spec: ModelSpec) -> Size | None:
        spec = replace(spec, defence=None, class_names=None)
        if all(spec != known_spec for known_spec, _ in self._sizes):
            network, metadata = build_network(spec)
            self._networks.append((spec, (network, metadata)))
            self._sizes.append((spec, metadata.get("size") and parse_size(spec.label, metadata["size"])))
        return next(size for known_spec, size in self._sizes if known_spec == spec)

    def find_common_size(self, specs: Iterable[ModelSpec]) -> Size | None:
        """Return the input size on which `specs` agree, or None. A callable without a `size` agrees with any."""
        sizes = list(filter(None, (spec.size or self._find_size(spec) for spec in specs)))
        return sizes[0] if sizes and sizes.count(sizes[0]) == len(sizes) else None
