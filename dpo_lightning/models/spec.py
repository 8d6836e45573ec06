"""Model specifications, and the parser for their string, mapping and list forms."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, get_args

from torch import nn

from dpo_lightning.data.class_map import ClassMap
from dpo_lightning.data.dataset import ImageSet
from dpo_lightning.exceptions import InputError, validate_integer
from dpo_lightning.images.size import format_size, parse_size
from dpo_lightning.models.class_groups import parse_class_map
from dpo_lightning.models.classifier import CHANNEL_ORDERS
from dpo_lightning.models.defences import Defence
from dpo_lightning.models.factory import LOADERS, find_library
from dpo_lightning.models.heads import HEAD_KINDS
from dpo_lightning.models.outputs import OutputKind
from dpo_lightning.models.paper import GROUPS as GROUPS
from dpo_lightning.models.preprocessing import parse_channel_values

HEAD_FIELDS = {"images": ("fit", "gallery"), "template": ("prompts",), "class_names": ("fit", "prompts", "gallery")}
"""The heads to which each field applies."""


def _resolve_file(description: str, path: Any) -> str:
    if not isinstance(path, str | Path) or not Path(path).expanduser().is_file():
        raise InputError(f"{description} {path} does not exist, or is not a file. Check the path.")
    return str(Path(path).expanduser().absolute())


def _resolve_images(images: Any) -> str | ImageSet:
    if isinstance(images, ImageSet):
        return images
    if not isinstance(images, str | Path) or not images or not Path(images).expanduser().exists():
        raise InputError(f"A model's images must be an existing directory or label file, not {images!r}.")
    return str(Path(images).expanduser().absolute())


@dataclass(frozen=True)
class ModelSpec:
    """Specification of one classifier. Explicit `size`, `mean` and `std` override the weights' metadata.

    Args:
        model: A timm name, timm's `local-dir:<directory>` or `hf-hub:<repository>`, `torchvision:<model>/<weights>`,
            `hf:<repository or directory>`, `robustbench:<name>`, an import path `<module>:<class or function>`, or
            an `nn.Module`. A victim may also be a callable, an `.onnx` file or a `.pt2` file.
        checkpoint: A safetensors or torch file of weights to load.
        classes: The number of outputs.
        size: Side length of the input, or its height and width, in pixels.
        mean: Subtracted from images in [0, 1]: one number or fraction, or one for each channel in `channel_order`.
        std: Divisor applied after `mean`, in the same form.
        args: Keyword arguments for the class or function that builds the model.
        name: The model's name in the results.
        defence: A chain of input transformations, as in `jpeg:50+bits:4`.
        ema: Whether to load the checkpoint's exponential-moving-average weights if it has them, as timm does.
        channels: 1 for greyscale input, or 3. Unset means inferred from the model.
        channel_order: `rgb` or `bgr`. Unset means that of the metadata, or else `rgb`.
        output_name: The name, key or index of the output to read, if the model has several.
        output: What a victim returns: `logits`, `probabilities` or `labels`. Unset means inferred from its output.
        class_map: The model's outputs that make up each class of the run. See `parse_class_map`.
        head: What classifies an encoder's embedding: `fit`, `prompts` or `gallery`. A library's classifier loses its
            own head. `embedding` is no head, which the loss `Embedding` implies.
        images: For `fit` and `gallery`, a directory or label file of labelled images. Unset means the run's images,
            which only a surrogate's `fit` may use.
        template: For `prompts`, a text in which `{}` stands for a class name. Unset means `a photo of a {}.`
        class_names: The head's classes. Unset means `data.classes`, or else ImageNet's.

    Raises:
        InputError: If a field is invalid, the checkpoint does not exist, or timm has no such weights.

    Examples:
        ```python
        victim = dpo.ModelSpec("my_models:Net", checkpoint="best.ckpt", size=96, mean=0.5, std=0.25)
        run = dpo.predict(dpo.TransferAttack(), dpo.ImageData("photos"), dpo.Zoo(test=victim))
        ```
    """

    model: str | Path | nn.Module | Callable[..., Any]
    checkpoint: str | Path | None = None
    classes: int | None = None
    size: int | list[int] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None
    defence: str | None = None
    ema: bool = field(default=True, kw_only=True)
    channels: int | None = field(default=None, kw_only=True)
    channel_order: str | None = field(default=None, kw_only=True)
    output_name: str | int | None = field(default=None, kw_only=True)
    output: OutputKind | None = field(default=None, kw_only=True)
    class_map: Any = field(default=None, kw_only=True)
    head: str | None = field(default=None, kw_only=True)
    images: str | Path | ImageSet | None = field(default=None, kw_only=True)
    template: str | None = field(default=None, kw_only=True)
    class_names: Sequence[str] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        parsers: dict[str, Callable[[Any], Any]] = {
            "checkpoint": lambda path: _resolve_file("The checkpoint", path),
            "model": self._resolve_model,
            "classes": lambda count: count,
            "size": lambda size: parse_size("A model's size", size),
            "mean": lambda mean: parse_channel_values("mean", mean),
            "std": lambda std: parse_channel_values("std", std),
            "class_map": parse_class_map,
            "images": _resolve_images,
            "class_names": lambda names: ClassMap(names).names,
            "defence": lambda defence: str(Defence.parse(defence)),
        }
        for name, parse in parsers.items():
            if (value := getattr(self, name)) is not None or name == "model":
                object.__setattr__(self, name, parse(value.tolist() if hasattr(value, "tolist") else value))
        self._validate_fields()

    def _resolve_model(self, model: Any) -> Any:
        if callable(model):
            return model
        if not isinstance(model, str | Path):
            raise InputError(f"A model is a name, a file, an nn.Module or a callable, not {model!r}.")
        loader = LOADERS[find_library(str(model))]
        return _resolve_file("The model file", model) if loader.kind == "file" else loader.pin_weights(self)

    def _validate_fields(self) -> None:
        if self.classes is not None:
            validate_integer("A model's classes", self.classes, 2)
        choices = {
            "channels": (1, 3),
            "channel_order": CHANNEL_ORDERS,
            "output": get_args(OutputKind),
            "head": HEAD_KINDS,
        }
        for name, values in choices.items():
            if (value := getattr(self, name)) not in (None, *values):
                raise InputError(f"A model's {name} must be {' or '.join(map(str, values))}, not {value!r}.")
        for name, heads in HEAD_FIELDS.items():
            if getattr(self, name) is not None and self.head not in heads:
                raise InputError(f"A model's {name} needs the head {' or '.join(heads)}. Set `head`, or remove it.")
        if self.head and self.output:
            raise InputError("A model with a head returns embeddings. Remove its `output`.")
        if self.template is not None and not (isinstance(self.template, str) and "{}" in self.template):
            raise InputError(
                f"A model's template must be a quoted text with {{}} for the class, not {self.template!r}."
            )
        if not isinstance(self.args, Mapping):
            raise InputError(f"A model's args are a mapping, as in {{depth: 3}}, not {self.args!r}.")
        if not isinstance(self.ema, bool):
            raise InputError(f"A model's ema must be true or false, not {self.ema!r}.")

    @property
    def library(self) -> str:
        """The key of the model's loader in `LOADERS`."""
        return find_library(self.model)

    @property
    def is_user_defined(self) -> bool:
        """Whether the architecture is the user's, and not a model library's."""
        return LOADERS[self.library].kind != "library"

    @property
    def is_file(self) -> bool:
        """Whether `model` is the path of an exported model."""
        return LOADERS[self.library].kind == "file"

    @property
    def model_name(self) -> str:
        """The model's name or file name, or the name of an object's function or class."""
        if not isinstance(self.model, str):
            return getattr(self.model, "__name__", type(self.model).__name__).strip("<>")
        return Path(self.model).name if self.is_file else self.model

    @property
    def label(self) -> str:
        """The model's name in the results, including the weights' tag or file and any defence."""
        name = self.model_name + (f"@{Path(self.checkpoint).name}" if self.checkpoint else "")
        if self.size and not self.is_user_defined and not self.checkpoint:
            name += f"@{format_size(self.size)}px"
        name += f"@{self.head}" if self.head in HEAD_FIELDS["class_names"] else ""
        return str(self.name or name) + (f"+{self.defence}" if self.defence else "")

    def replace_head(self, head: str, images: ImageSet | None = None) -> "ModelSpec":
        """Return the spec of the same network with another head, and without the fields that concern its classes."""
        return replace(self, head=head, images=images, template=None, class_names=None, class_map=None, output=None)

    def bind_class_names(self, names: Sequence[str]) -> "ModelSpec":
        """Return the spec whose head has the classes `names`, unless it has its own or there are none."""
        needs_names = names and self.head in HEAD_FIELDS["class_names"] and not self.class_names
        return replace(self, class_names=names) if needs_names else self

    def get_config(self) -> str | dict[str, Any]:
        """Return the serializable form for a config file. For an object, only its name is stored."""
        config = {item.name: getattr(self, item.name) for item in fields(self)}
        config = {key: value for key, value in config.items() if value is not None and value != {}}
        if not self.checkpoint:
            del config["ema"]
        if self.library == "object":
            config["model"] = f"<{self.model_name} object from Python>"
        # A comma or a plus in a bare name would be read as a list or a defence.
        return config["model"] if len(config) == 1 and not re.search("[,+]", config["model"]) else config


Models = str | Path | Callable[..., Any] | ModelSpec | Mapping[str, Any] | Sequence[Any] | None


def _parse_mapping(config: Mapping[str, Any]) -> list[ModelSpec]:
    field_names = [item.name for item in fields(ModelSpec)]
    if "model" not in config or set(config) - set(field_names):
        raise InputError(
            f"A model needs the key model, and accepts {', '.join(field_names)}. "
            f"This one has {', '.join(map(str, config))}."
        )
    model = config["model"]
    members = GROUPS.get(model, [model]) if isinstance(model, str) else [model]
    if len(members) >= 2 and (config.get("name") or config.get("checkpoint")):
        raise InputError(
            f"{model} is a group of several models, which cannot share a name or a checkpoint. List them separately."
        )
    return [ModelSpec(**{**config, "model": member}) for member in members]


def parse_models(models: Models) -> list[ModelSpec]:
    """Parse one or more model specifications.

    Args:
        models: A model name, a group name, `name+defence`, comma-separated names, a mapping of `ModelSpec` fields,
            a file, an `nn.Module`, a callable, a list of any of these, or None.

    Raises:
        InputError: If a specification is invalid.
    """
    if models is None:
        return []
    if isinstance(models, ModelSpec):
        return [models]
    if isinstance(models, Path) or callable(models):
        return [ModelSpec(models)]
    if isinstance(models, Mapping):
        return _parse_mapping(models)
    if not isinstance(models, str):
        if not isinstance(models, Sequence):
            raise InputError(f"{models!r} is not a model. Pass a name, a mapping or a list.")
        return [spec for part in models for spec in parse_models(part)]
    if LOADERS[find_library(models)].kind == "file" and os.path.isfile(os.path.expanduser(models)):
        return [ModelSpec(models)]  # A path may contain a comma or a plus.
    if "," in models:
        return parse_models(re.findall(r"[^,\s][^,]*", models))
    name, _, defence = map(str.strip, models.partition("+"))
    if not name:
        raise InputError("A model's name is empty. For no models, write none.")
    return [replace(ModelSpec(member), defence=defence or None) for member in GROUPS.get(name, [name])]
