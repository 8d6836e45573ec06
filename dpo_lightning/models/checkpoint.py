"""Strict loading of checkpoints, without executing code from them."""

import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from dpo_lightning.exceptions import InputError, format_error
from dpo_lightning.tensor_files import has_placeholder, is_placeholder_of, read_checkpoint

STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
EMA_KEYS = ("state_dict_ema", "model_ema", "ema_state_dict", "ema_model", "ema")
"""Keys of exponential-moving-average weights, in order of precedence. The first two are timm's."""
EMA_PREFIX = re.compile(r"(^|[._])ema[._]")
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "module")
"""What compilation, activation checkpointing and data parallelism insert into keys, at any depth."""


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and len(value) > 0
        and all(isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in value.items())
    )


def _find_state_dict(checkpoint: Any, ema: bool) -> Mapping[str, Tensor] | None:
    """Search nested mappings for the state dict with the highest precedence."""
    if _is_state_dict(checkpoint):
        return checkpoint
    if not isinstance(checkpoint, Mapping):
        return None
    keys = [*EMA_KEYS, *STATE_DICT_KEYS] if ema else list(STATE_DICT_KEYS)
    if ema and "meta" in checkpoint:  # MMEngine swaps the two: its `state_dict` has the averaged weights.
        keys.remove("ema_state_dict")
    return next(filter(None, (_find_state_dict(checkpoint.get(key), ema) for key in keys)), None)


def _apply_pruning_masks(network: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Merge the `_orig` and `_mask` entries of `torch.nn.utils.prune`, unless the network is pruned itself."""
    merged = dict(state)
    if not prune.is_pruned(network):
        for key in (key.removesuffix("_orig") for key in state if key.endswith("_orig")):
            if f"{key}_mask" in state:
                merged[key] = merged.pop(f"{key}_orig") * merged.pop(f"{key}_mask")
    return merged


def _find_prefixes(network: nn.Module, state: Mapping[str, Tensor]) -> tuple[set[str], list[str]]:
    """Return the prefixes under which `state` has the first key of `network`, and those with all its parameters."""
    first_key, names = next(iter(network.state_dict()), ""), [name for name, _ in network.named_parameters()]
    prefixes = {key.removesuffix(first_key) for key in state if key == first_key or key.endswith(f".{first_key}")}
    return prefixes, sorted(prefix for prefix in prefixes if all(prefix + name in state for name in names))


class Checkpoint:
    """A safetensors or torch file of weights.

    Args:
        path: The file. Its state dict may be nested, and its keys may have a common prefix such as `model.`.
        ema: Whether to prefer exponential-moving-average weights if the file has them, as timm does.

    Raises:
        InputError: If the file is unreadable.
    """

    def __init__(self, path: str | Path, ema: bool = True) -> None:
        self.path, self._ema, self._content = path, ema, read_checkpoint(Path(path))

    def add_hyperparameters(self, factory: Callable[..., Any], args: Mapping[str, Any]) -> dict[str, Any]:
        """Complete `args` with the hyperparameters that Lightning stored and `factory` accepts."""
        content = self._content if isinstance(self._content, Mapping) else {}
        stored, parameters = content.get("hyper_parameters", {}), inspect.signature(factory).parameters
        names = [name for name, item in parameters.items() if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)]
        if content.get("hparams_name") in names:  # One argument holds all of them.
            stored = {content["hparams_name"]: stored}
        elif not isinstance(stored, Mapping):
            stored = dict.fromkeys(names, stored)
        accepts_all = hasattr(factory, "load_from_checkpoint") and len(names) < len(parameters)
        stored = {key: value for key, value in stored.items() if key in names or (accepts_all and key[0] != "_")}
        defaults = {name: parameters[name].default for name in names}
        stored = {key: value for key, value in stored.items() if not is_placeholder_of(value, defaults.get(key))}
        if keys := [key for key, value in stored.items() if key not in args and has_placeholder(value)]:
            raise InputError(
                f"{self.path} stores the hyperparameters {', '.join(keys)} as objects, and loading those could "
                "execute code. Set them in `args`, or name a function without arguments that builds the model."
            )
        return stored | dict(args)

    def select_weights(self, network: nn.Module) -> dict[str, Tensor]:
        """Return the entries that belong to `network`, without their common prefix."""
        if (state := _find_state_dict(self._content, self._ema)) is None:
            raise InputError(f"{self.path} contains no state dict. Save it with torch.save(model.state_dict(), path).")
        state, keys = _apply_pruning_masks(network, state), list(network.state_dict())
        if not _find_prefixes(network, state)[1]:
            wrappers = set(WRAPPER_NAMES) - {part for key in keys for part in key.split(".")}
            renamed = {".".join(part for part in key.split(".") if part not in wrappers): state[key] for key in state}
            state = renamed if len(renamed) == len(state) else state
        prefixes, complete = _find_prefixes(network, state)
        candidates = [prefix for prefix in complete if bool(EMA_PREFIX.search(prefix)) == self._ema] or complete
        prefix = candidates[0] if candidates else min(prefixes, key=len, default="")
        pairs = ((state.get(prefix + key), state.get(other + key)) for other in candidates[1:] for key in keys)
        if not all(first is not None and second is not None and torch.equal(first, second) for first, second in pairs):
            raise InputError(
                f"{self.path} contains the network more than once, under {' and '.join(map(repr, candidates))}, "
                "with different weights. Save one of them to a separate file."
            )
        copy_keys = {other + key for other in complete if other != prefix for key in keys}
        state = {key: tensor for key, tensor in state.items() if key not in copy_keys}
        weights = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
        # A wrapper may store vectors, such as a loss's class weights, and aliases. Another matrix indicates a layer.
        addresses = {tensor.data_ptr() for tensor in weights.values()}
        if layers := [
            key for key, item in state.items() if item.data_ptr() not in addresses and item.squeeze().ndim > 1
        ]:
            raise InputError(
                f"{self.path} has layers outside {prefix!r} that the model lacks: {', '.join(layers[:3])}. "
                "Specify the enclosing module by its import path, or save only the model's weights."
            )
        return weights

    def infer_class_count(self, network: nn.Module) -> int | None:
        """Return the number of outputs of the stored head, if only that distinguishes its shapes from `network`'s."""
        weights = self.select_weights(network)
        shapes = [
            (weights[key].shape, tensor.shape)
            for key, tensor in network.named_parameters()
            if key in weights and weights[key].shape != tensor.shape
        ]
        counts = {stored[0] if stored and stored[1:] == current[1:] else None for stored, current in shapes}
        return counts.pop() if len(counts) == 1 else None

    def load_weights(self, network: nn.Module) -> nn.Module:
        """Load all weights of `network` in float32, and return it.

        Raises:
            InputError: If the file is ambiguous, or a weight is missing, unexpected or of another shape.
        """
        try:
            network.float().load_state_dict(self.select_weights(network))
        except RuntimeError as error:
            raise InputError(
                f"{self.path} does not match the model. Check its architecture, `size`, `channels` and `classes`. "
                + format_error(error)
            ) from error
        return network

    def build_network(self, build: Callable[..., Any], args: dict[str, Any], class_parameter: str | None) -> nn.Module:
        """Call `build` with `args`, and load the weights. The stored head sets a `class_parameter` that is unset."""
        network = build(**args)
        if hasattr(network, "load_from_checkpoint") and "pytorch-lightning_version" in self._content:
            network.configure_model()
            network.on_load_checkpoint(self._content)
        if class_parameter and class_parameter not in args and (count := self.infer_class_count(network)):
            return self.build_network(build, args | {class_parameter: count}, None)
        return self.load_weights(network)
