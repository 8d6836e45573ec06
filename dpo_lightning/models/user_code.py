"""Loaders for models in the user's own code: import paths and Python objects."""

from __future__ import annotations

import copy
import inspect
import os
import pkgutil
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import partial
from typing import TYPE_CHECKING, Any

import timm
import torch
from torch import nn

from dpo_lightning.exceptions import InputError, format_error
from dpo_lightning.models.checkpoint import Checkpoint
from dpo_lightning.models.exported import OpaqueNetwork
from dpo_lightning.models.libraries import get_timm_metadata
from dpo_lightning.models.paper import GROUPS
from dpo_lightning.models.preprocessing import NetworkWithMetadata

if TYPE_CHECKING:
    from dpo_lightning.models.spec import ModelSpec

CLASS_COUNT_PARAMETERS = ("num_classes", "n_classes", "classes")


def unwrap_parallel(network: nn.Module) -> nn.Module:
    """Remove a data-parallel wrapper, which binds a network to its training devices."""
    return network.module if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel) else network


def _can_bind(function: Callable[..., Any], *positional: Any, args: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*positional, **args)
    except TypeError:
        return False
    return True


def _import_factory(name: str) -> Callable[..., Any]:
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        if os.path.isfile(name):
            raise InputError(
                f"{name} is not an .onnx or .pt2 file. Give weights as the checkpoint of an architecture, as in "
                f"{{model: resnet50.a1_in1k, checkpoint: {name}}}."
            ) from error
        matches = get_close_matches(name, [*GROUPS, *timm.list_models(), *timm.list_pretrained()], 3)
        matches = [f"hf:{name}", f"local-dir:{name}"] if os.path.isfile(f"{name}/config.json") else matches
        raise InputError(
            f"{name} is not a timm model, a zoo, or something that can be imported ({format_error(error)})."
            + (f" Did you mean {' or '.join(matches)}?" if matches else "")
        ) from error
    if not callable(factory) or isinstance(factory, nn.Module):
        raise InputError(
            f"{name} is a {type(factory).__name__}. Specify a class or a function that builds it: module:Class."
        )
    return factory


def load_import_path(spec: ModelSpec, name: str) -> NetworkWithMetadata:
    """Import a function of images, or a class or function that builds the model."""
    factory = _import_factory(name)
    # A victim requires one argument besides `args`, and a factory does not.
    if not inspect.isclass(factory) and _can_bind(factory, None, args=spec.args) > _can_bind(factory, args=spec.args):
        return OpaqueNetwork(partial(factory, **spec.args)), {}

    def build_with_seed(seed: int, /, **args: Any) -> nn.Module:
        torch.default_generator.manual_seed(seed)
        network = factory(**args)
        if not callable(network):
            raise InputError(f"{name} returned a {type(network).__name__}, not an nn.Module or a callable.")
        return unwrap_parallel(network) if isinstance(network, nn.Module) else OpaqueNetwork(network)

    if spec.checkpoint:
        checkpoint, parameters = Checkpoint(spec.checkpoint, spec.ema), inspect.signature(factory).parameters
        args = checkpoint.add_hyperparameters(factory, spec.args)
        class_parameter = next((key for key in CLASS_COUNT_PARAMETERS if key in parameters), None)
        return checkpoint.build_network(partial(build_with_seed, 0), args, class_parameter), {}
    network = build_with_seed(0, **spec.args)
    if not all(map(torch.equal, network.parameters(), build_with_seed(1, **spec.args).parameters())):
        raise InputError(f"{name} is initialized with random weights. Set its checkpoint.")
    return network, {}


def load_object(spec: ModelSpec, name: str) -> NetworkWithMetadata:
    """Copy an `nn.Module`, or wrap any other callable."""
    assert callable(spec.model)
    if inspect.isclass(spec.model):
        raise InputError(f"{spec.model_name} is a class. Pass an instance of it, or its import path.")
    if not isinstance(spec.model, nn.Module):
        return OpaqueNetwork(partial(spec.model, **spec.args) if spec.args else spec.model), {}
    # Pruning leaves a computed `weight` attribute, which `deepcopy` rejects.
    attributes = (value for module in spec.model.modules() for value in vars(module).values())
    memo = {id(value): value.detach().clone() for value in attributes if torch.is_tensor(value) and not value.is_leaf}
    network = copy.deepcopy(unwrap_parallel(spec.model), memo)
    if spec.checkpoint:
        return Checkpoint(spec.checkpoint, spec.ema).load_weights(network), {}
    return network, get_timm_metadata(network)
