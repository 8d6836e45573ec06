"""Reads safetensors and torch files without executing code from them."""

import pickle
import shlex
import sys
import tarfile
from argparse import Namespace
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from dpo_lightning.exceptions import InputError, format_error

CONVERSION_SCRIPT = (
    'import sys, torch; torch.save(torch.load(sys.argv[1], map_location="cpu", weights_only=False), sys.argv[2])'
)
DATA_CLASSES = {"Namespace": Namespace, "PosixPath": Path, "WindowsPath": Path}
"""Classes of hyperparameters that only hold data, so that they need no placeholder."""


class _ObjectPlaceholder:
    """Replaces a non-tensor object in a checkpoint, such as hyperparameters, so that its code is not executed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _DictPlaceholder:
    """Replaces a dict subclass. The weights-only unpickler sets items only on the standard dict types."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


def _create_placeholder(name: str) -> tuple[type, str]:
    base = _DictPlaceholder if name.lower().endswith("dict") else _ObjectPlaceholder
    return DATA_CLASSES.get(name.rpartition(".")[2]) or type("UnloadedObject", (base,), {"import_path": name}), name


def has_placeholder(value: Any) -> bool:
    """Return whether a value from `read_checkpoint` has a placeholder, at any depth."""
    return "UnloadedObject" in repr(value)


def is_placeholder_of(value: Any, definition: Any) -> bool:
    """Return whether a value from `read_checkpoint` stands for the class or function `definition` itself."""
    import_path = f"{getattr(definition, '__module__', '')}.{getattr(definition, '__qualname__', '')}"
    return isinstance(value, type) and getattr(value, "import_path", None) == import_path


def _is_legacy_format(path: Path) -> bool:
    """Whether `path` has one of the two `torch.save` formats before torch 1.6: a pickle stream or a tar archive."""
    with path.open("rb") as file:
        header = file.read(32)
    if torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in header:
        return True
    try:
        with tarfile.open(path, "r:") as archive:
            member = archive.next()
    except tarfile.TarError:
        return False
    return member is not None and member.name in ("sys_info", "pickle", "tensors", "storages")


def _reject_legacy_format(path: Path) -> None:
    """Raise an `InputError` with the conversion command if `path` cannot be loaded with `weights_only=True`."""
    if _is_legacy_format(path):
        converted_path = path.with_stem(f"{path.stem}-converted")
        command = shlex.join([sys.executable, "-c", CONVERSION_SCRIPT, str(path), str(converted_path)])
        raise InputError(
            f"The checkpoint {path} has the file format of torch before 1.6, and loading that format can execute "
            f"code from the file. If you trust the file, convert it with this command and use {converted_path}:\n"
            f"{command}"
        )


def read_checkpoint(path: Path) -> Any:
    """Deserialize a safetensors or torch file to the CPU. Objects of unknown classes become placeholders.

    Raises:
        InputError: If the file is missing or damaged, or has the format of torch before 1.6.
    """
    if not path.is_file():
        raise InputError(f"The checkpoint {path} does not exist. Check the path.")
    _reject_legacy_format(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            with torch.serialization.safe_globals([_create_placeholder(name) for name in names]):
                return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The exception type depends on the parser that fails.
        raise InputError(
            f"{path} is damaged, or contains unsupported objects ({format_error(error)[:80]}). "
            "Save it with torch.save(model.state_dict(), path)."
        ) from error
