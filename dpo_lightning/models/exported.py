"""Victims that are opaque functions on the CPU: callables, ONNX files and `torch.export` files."""

from __future__ import annotations

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dpo_lightning.exceptions import InputError
from dpo_lightning.models.classifier import ANY_BATCH_SIZE
from dpo_lightning.models.libraries import import_extra
from dpo_lightning.models.preprocessing import NetworkWithMetadata, parse_channel_values

if TYPE_CHECKING:
    from dpo_lightning.models.spec import ModelSpec

ONNX_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
ONNX_EXTERNAL_DATA = re.compile(rb"\n\x08location\x12([\x01-\x7f])")
"""The protobuf encoding of a tensor's `location` entry, up to the length of the file name."""
PT2_DATA_FILE = re.compile(
    r"(models|data/weights|data/constants)/[^/]+\.json|data/weights/weight_\d+|data/constants/tensor_\d+"
    r"|archive_format|archive_version|byteorder|(\.data|extra)/.*"
)
"""The members of a `.pt2` archive that torch neither unpickles nor loads as a library."""


class OpaqueNetwork(nn.Module):
    """Adapts a function of a batch of images. Moving it or changing its mode does not affect the function.

    Args:
        function: Takes a float32 tensor on the CPU, (B, C, H, W).
        file_hash: Identifies the files that the function was loaded from, if there are any.
    """

    def __init__(self, function: Callable[[Tensor], Any], file_hash: str | None = None) -> None:
        super().__init__()
        self.function, self.file_hash = function, file_hash

    def forward(self, images: Tensor) -> Any:
        """Return the function's output."""
        return self.function(images)


def _hash_files(paths: Iterable[Path]) -> str:
    hasher = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hasher.update(hashlib.file_digest(file, "sha256").digest())
    return hasher.hexdigest()[:16]


def _adapt_input(
    spec: ModelSpec, function: Callable[[Tensor], Any], shape: list[Any], dtype: torch.dtype, metadata: dict[str, Any]
) -> tuple[Callable[[Tensor], Any], dict[str, Any]]:
    """Wrap a file's `function` to take floats, (B, C, H, W), and complete its `metadata` from its input's `shape`."""
    if len(shape) != 4 or dtype not in ONNX_DTYPES.values():
        raise InputError(
            f"{spec.model} must take floating-point or uint8 images as (B, C, H, W) or (B, H, W, C), "
            f"but its input is {dtype} of shape {shape}."
        )
    lengths = [length if isinstance(length, int) else None for length in shape]
    is_channels_last = lengths[3] in (1, 3) and lengths[1] not in (1, 3)
    channels, height, width = (lengths[3], *lengths[1:3]) if is_channels_last else lengths[1:]
    if channels not in (1, 3, None):
        raise InputError(f"{spec.model} must take images with 1 or 3 channels, but its input is {shape}.")
    for key, neutral_value in {"mean": 0, "std": 1}.items() if dtype == torch.uint8 else ():
        value = metadata.setdefault(key, neutral_value) if getattr(spec, key) is None else getattr(spec, key)
        if torch.tensor(value).ne(neutral_value).any():
            raise InputError(
                f"{spec.model} takes uint8 levels, which cannot hold images normalized with the {key} {value}. "
                "Such a file normalizes inside: set mean 0 and std 1."
            )

    def convert_and_run(images: Tensor) -> Any:
        images = (images * 255).round().clamp(0, 255) if dtype == torch.uint8 else images
        return function((images.permute(0, 2, 3, 1) if is_channels_last else images).to(dtype).contiguous())

    return convert_and_run, metadata | {"channels": channels, "size": [height, width] if height and width else None}


def load_onnx(spec: ModelSpec, filename: str) -> NetworkWithMetadata:
    """Load an ONNX file. Its metadata has the input's shape, and the `mean` and `std` in its `metadata_props`."""
    path, onnxruntime = Path(filename), import_extra("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The attack needs the same cores.
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    inputs, output_names = session.get_inputs(), [output.name for output in session.get_outputs()]
    if len(inputs) != 1 or inputs[0].type not in ONNX_DTYPES:
        description = ", ".join(f"{item.name}: {item.type}" for item in inputs)
        raise InputError(f"{path} must have one input, of floating-point or uint8 images, but has {description}.")
    properties, shape = session.get_modelmeta().custom_metadata_map, inputs[0].shape
    metadata: dict[str, Any] = {
        key: parse_channel_values(key, json.loads(properties[key]))
        for key in ("mean", "std")
        if key in properties and getattr(spec, key) is None
    }
    if isinstance(shape[0], int) and shape[0] > 0:
        metadata["batch_sizes"] = shape[0], shape[0]

    def run_session(images: Tensor) -> dict[str, Any]:
        return dict(zip(output_names, session.run(None, {inputs[0].name: images.numpy()}), strict=True))

    function, metadata = _adapt_input(spec, run_session, shape, ONNX_DTYPES[inputs[0].type], metadata)
    content = path.read_bytes()
    data_files = {content[match.end() : match.end() + ord(match[1])] for match in ONNX_EXTERNAL_DATA.finditer(content)}
    file_hash = _hash_files([path, *(path.parent / data_file.decode() for data_file in sorted(data_files))])
    return OpaqueNetwork(function, file_hash), metadata


def _reject_pickled_objects(path: Path) -> None:
    """Raise `InputError` if `torch.export.load` would unpickle arbitrary objects or load a library from `path`."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.partition("/")[2]
            if name.startswith("data/sample_inputs/"):
                content = archive.read(member)
                is_safe = not content or not torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))
            elif name.endswith("_config.json"):
                payloads = json.loads(archive.read(member))["config"].values()
                is_safe = not any(payload["use_pickle"] for payload in payloads)
            else:
                is_safe = PT2_DATA_FILE.fullmatch(name) is not None
            if not is_safe:
                raise InputError(
                    f"{path} has pickled objects or compiled code in {member.filename}, and loading them can execute "
                    "code. Export it again with plain tensors. If you trust it, load it in a function of your own."
                )


def load_program(spec: ModelSpec, filename: str) -> NetworkWithMetadata:
    """Load a file of `torch.export.save`. Its metadata has the input's shape."""
    _reject_pickled_objects(path := Path(filename))
    from torch.export.passes import move_to_device_pass

    with path.open("rb") as file:
        program = move_to_device_pass(torch.export.load(file), "cpu")
    names = program.graph_signature.user_inputs
    if len(names) != 1:
        raise InputError(f"{path} must have one input, the images, but has {len(names)}.")
    example = next(node.meta["val"] for node in program.graph.nodes if node.name == names[0])
    minimum = maximum = example.shape[0]
    if not isinstance(minimum, int):
        bounds = program.range_constraints[minimum.node.expr]
        minimum, maximum = int(bounds.lower), int(min(bounds.upper, ANY_BATCH_SIZE[1]))
    metadata = {"batch_sizes": (minimum, maximum)}
    function, metadata = _adapt_input(spec, program.module(), list(example.shape), example.dtype, metadata)
    return OpaqueNetwork(function, _hash_files([path])), metadata
