"""The components that a config can name, by base class.

A parameter annotated with one of these base classes, or with a list of one, is built from `class_path` and `init_args`.
"""

import inspect
import pkgutil
import reprlib
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, callbacks, loggers
from lightning.pytorch.loggers import Logger

from dpo_lightning.core import refinements, transforms
from dpo_lightning.core.attack import LOSSES, NORMS, UPDATE_RULES
from dpo_lightning.core.component import Component, find_class
from dpo_lightning.core.losses import Loss
from dpo_lightning.core.norms import Norm
from dpo_lightning.core.protocol import BaseAttack
from dpo_lightning.core.refinements import Refinement
from dpo_lightning.core.transforms import Transform
from dpo_lightning.core.update_rules import UpdateRule
from dpo_lightning.exceptions import InputError, format_error
from dpo_lightning.options.config_file import is_null


def _index_subclasses(base: type, candidates: list[object]) -> dict[str, type]:
    classes = [cls for cls in candidates if isinstance(cls, type) and issubclass(cls, base)]
    return {cls.__name__: cls for cls in classes if not inspect.isabstract(cls)}


REGISTRY: dict[type, dict[str, type]] = {
    Transform: _index_subclasses(Transform, [getattr(transforms, name) for name in transforms.__all__]),
    UpdateRule: _index_subclasses(UpdateRule, list(UPDATE_RULES)),
    Refinement: _index_subclasses(Refinement, [getattr(refinements, name) for name in refinements.__all__]),
    Loss: _index_subclasses(Loss, list(LOSSES)),
    Norm: _index_subclasses(Norm, list(NORMS)),
    BaseAttack: {},
    Callback: _index_subclasses(Callback, [getattr(callbacks, name) for name in callbacks.__all__]),
    Logger: _index_subclasses(Logger, [getattr(loggers, name) for name in loggers.__all__]),
}


def resolve_class(base: type, class_path: object) -> type:
    """Find a component's class.

    Args:
        base: A key of `REGISTRY`.
        class_path: A registered name in any letter case or in snake case, `module.Class`, `module:Class`, or a class.

    Raises:
        InputError: If the class cannot be found, or is not a concrete subclass of `base`.
    """
    if isinstance(class_path, type) and issubclass(class_path, base):
        return class_path
    if not isinstance(class_path, str):
        raise InputError(f"The class_path of a {base.__name__} must be a class name, not {class_path!r}.")
    if cls := find_class(class_path, REGISTRY[base].values()):
        return cls
    if "." not in class_path and ":" not in class_path:
        names = f", or one of: {', '.join(REGISTRY[base])}" if REGISTRY[base] else ""
        raise InputError(f"Unknown {base.__name__} {class_path}. Expected an import path such as module.Class{names}.")
    try:
        cls = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"The {base.__name__} {class_path} cannot be imported: {format_error(error)}") from error
    if not isinstance(cls, type) or not issubclass(cls, base) or inspect.isabstract(cls):
        raise InputError(f"{class_path} is not a concrete subclass of {base.__name__}.")
    return cls


def split_component_config(config: Any, name: str) -> dict[str, Any]:
    """Return a component's fields, and its `class_path` if the config names a class.

    Args:
        config: A class name, a `Component`, or a mapping whose fields are under `init_args` or beside `class_path`.
        name: The option's name, for error messages.
    """
    if isinstance(config, Component):
        return {"class_path": type(config), **config.get_init_args()}
    fields = dict(config) if isinstance(config, Mapping) else {"class_path": config}
    init_args = {} if is_null(value := fields.pop("init_args", None)) else value
    if not isinstance(init_args, Mapping):
        raise InputError(f"{name}.init_args must be a mapping, not {reprlib.repr(init_args)}.")
    return {str(key).removeprefix("init_args."): value for key, value in {**init_args, **fields}.items()}
