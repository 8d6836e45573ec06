"""Loaders for timm, torchvision, Hugging Face and RobustBench. Each library reads its own files."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import timm
import torch
import torchvision
from timm.data.config import resolve_data_config
from timm.data.transforms_factory import create_transform
from torch import nn
from torch.overrides import TorchFunctionMode

from dpo_lightning.downloads import get_cache_directory
from dpo_lightning.exceptions import InputError, format_error
from dpo_lightning.images.size import get_shape
from dpo_lightning.models.checkpoint import Checkpoint
from dpo_lightning.models.encoders import ImageTower, encode_texts, is_declared_encoder
from dpo_lightning.models.preprocessing import NetworkWithMetadata, measure_preprocessing

if TYPE_CHECKING:
    from dpo_lightning.models.spec import ModelSpec

TEST_SIZE_FAMILIES = ("dm_nfnet", "resnetrs", "tf_efficientnetv2")
"""timm architectures that are trained below the resolution at which their authors evaluate them."""
INITIALIZERS = ("uniform_", "normal_", "kaiming_uniform_", "erfinv_", "mul_", "add_", "clamp_")
INSTALL_COMMANDS = {
    "onnx": 'pip install ".[onnx]", on Python 3.14, since onnxruntime has no build for 3.15',
    "huggingface": 'pip install ".[huggingface]"',
    # robustbench pins timm 1.0.9, which fails at import with current torch. The extra has its other dependencies.
    "robustbench": 'pip install ".[robustbench]" && pip install --no-deps robustbench',
}


class _SkipRandomWeights(TorchFunctionMode):
    """Skips the random initialization of parameters that a strict load overwrites. It dominates the loading time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(tensor, nn.Parameter) and func.__name__ in INITIALIZERS:
            return tensor
        return func(*args, **(kwargs or {}))


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an `InputError` with the command that installs its `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This model needs the {extra} extra ({format_error(error)}). In a clone: {INSTALL_COMMANDS[extra]}"
        ) from error


def _build_with_weights(spec: ModelSpec, build: Callable[..., nn.Module], args: dict[str, Any]) -> nn.Module:
    """Call `build` with `args` and the spec's own, and load the spec's checkpoint if it has one."""
    args = args | ({"num_classes": spec.classes} if spec.checkpoint and spec.classes else {}) | dict(spec.args)
    with _SkipRandomWeights():
        if not spec.checkpoint:
            return build(**args)
        return Checkpoint(spec.checkpoint, spec.ema).build_network(build, args, "num_classes")


@cache
def pin_timm_tag(name: str) -> str:
    """Append the default weight tag to a timm name that has none, because defaults change between timm releases."""
    if ":" in name:
        return name
    tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
    if name not in tags and (not tags or "." in name):
        raise InputError(
            f"timm has no pretrained weights called {name}. "
            + (f"It has {', '.join(tags[:12])}." if tags else "Set a checkpoint.")
        )
    return name if name in tags else f"{name}.{timm.get_pretrained_cfg(name).tag}"  # type: ignore[union-attr]


def get_timm_metadata(network: Any) -> dict[str, Any]:
    """Return the preprocessing of a network's `pretrained_cfg`, or nothing if it has none."""
    if not (config := getattr(network, "pretrained_cfg", None)):
        return {}
    name = f"{config.get('architecture')}.{config.get('tag')}"
    size = tuple(config["input_size"])
    is_published = timm.is_model_pretrained(name) and size == timm.get_pretrained_cfg_value(name, "input_size")
    # For other weights, timm's larger test size is an optional gain over the size at which they were published.
    use_test_size = is_published and (size[-1] < 224 or name.startswith(TEST_SIZE_FAMILIES))
    use_test_size &= not config.get("fixed_input_size") and config.get("source") != "local-dir"
    settings = resolve_data_config(model=network, use_test_size=use_test_size)
    if config.get("fixed_input_size") and (shape := getattr(getattr(network, "patch_embed", None), "img_size", None)):
        settings["input_size"] = (3, *get_shape(shape))  # `pretrained_cfg` does not reflect an `img_size` argument.
    settings["crop_pct"] = 1.0  # The crop is never applied, and above 1 it pads.
    return measure_preprocessing(create_transform(**settings), settings["mean"], settings["std"])


def load_timm(spec: ModelSpec, name: str) -> NetworkWithMetadata:
    """Load a registered timm model, or one that timm saved: `local-dir:<directory>` or `hf-hub:<repository>`."""
    if not spec.checkpoint and (spec.args.get("num_classes") or "in_chans" in spec.args):
        raise InputError(f"{name} would get a layer of random weights from these args. Set a checkpoint.")
    source, colon, location = name.partition(":")
    args: dict[str, Any] = {"in_chans": 1} if spec.checkpoint and spec.channels == 1 else {}
    # A fixed-size architecture has to be built at the size of its checkpoint.
    is_fixed = not colon and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
    if spec.checkpoint and spec.size and is_fixed and not {"dynamic_img_size", "strict_img_size"} & set(spec.args):
        args["img_size"] = spec.size if isinstance(spec.size, int) else get_shape(spec.size)
    build = partial(timm.create_model, source + colon + os.path.expanduser(location), pretrained=not spec.checkpoint)
    network = _build_with_weights(spec, build, args)
    if spec.head and not is_declared_encoder(network):
        network.reset_classifier(0)  # type: ignore[operator]
    # Without a tag, the preprocessing of a user's checkpoint is unknown.
    return network, get_timm_metadata(network) if colon or "." in name else {}


def pin_torchvision_version(name: str) -> str:
    """Replace `DEFAULT` by the version that it stands for, which changes between torchvision releases."""
    architecture, _, version = name.removeprefix("torchvision:").partition("/")
    if version != "DEFAULT" or architecture.lower() not in torchvision.models.list_models():
        return name
    return f"torchvision:{architecture}/{torchvision.models.get_model_weights(architecture)[version].name}"


def load_torchvision(spec: ModelSpec, name: str) -> NetworkWithMetadata:
    """Load `<architecture>/<version>`. With a checkpoint, the version only provides the preprocessing."""
    architecture, _, version = name.partition("/")
    versions = torchvision.models.get_model_weights(architecture)
    names = [weights.name for weights in versions]
    if version not in names and (not spec.checkpoint or version):
        raise InputError(
            "Specify the weights' version, since versions differ in accuracy: "
            f"{' or '.join(f'torchvision:{architecture}/{option}' for option in names)}."
        )
    preset = versions[version].transforms() if version else None
    args: dict[str, Any] = {"weights": None if spec.checkpoint else versions[version]}
    if spec.checkpoint and architecture in ("inception_v3", "googlenet"):
        if not version and "transform_input" not in spec.args:
            raise InputError(
                f"{architecture} renormalizes its input if it was trained from torchvision's weights. If so, use "
                f"torchvision:{architecture}/{names[0]}, and otherwise set args: {{transform_input: false}}."
            )
        # The arguments that torchvision sets when it loads pretrained weights.
        args |= {"transform_input": True, "aux_logits": architecture == "inception_v3"} if version else {}
        args["init_weights"] = False
    if spec.checkpoint and architecture.startswith("vit_") and (size := spec.size or (preset and preset.crop_size[0])):
        args["image_size"] = size
    network = _build_with_weights(spec, partial(torchvision.models.get_model, architecture), args)
    return network, measure_preprocessing(preset, preset.mean, preset.std) if preset else {}


def load_huggingface(spec: ModelSpec, name: str) -> NetworkWithMetadata:
    """Load a repository or a directory. A checkpoint of `save_pretrained` brings its own config and processor."""
    transformers = import_extra("transformers", "huggingface")
    transformers.logging.disable_progress_bar()
    source = processor_source = os.path.expanduser(name)
    path = Path(spec.checkpoint or name)
    has_config = path.name in ("model.safetensors", "pytorch_model.bin") and path.with_name("config.json").exists()
    if has_config:
        source = str(path.parent)
        processor_source = source if path.with_name("preprocessor_config.json").exists() else processor_source
    revision = spec.args.get("revision")
    architecture = (transformers.AutoConfig.from_pretrained(source, revision=revision).architectures or [""])[0]
    is_encoder = architecture and "Classification" not in architecture and (has_config or not spec.checkpoint)
    # `AutoModel` would drop the projection of an image tower that was saved alone.
    encoder_class = architecture if architecture.endswith("WithProjection") else "AutoModel"
    load = getattr(transformers, encoder_class if is_encoder else "AutoModelForImageClassification").from_pretrained
    network, report = load(source, output_loading_info=True, **spec.args)
    if spec.checkpoint and not has_config:
        checkpoint, config = Checkpoint(spec.checkpoint, spec.ema), network.config
        config.num_labels = spec.classes or checkpoint.infer_class_count(network) or config.num_labels
        # transformers converts the key names of its files to those of its modules.
        options = {"config": config, "state_dict": checkpoint.select_weights(network), "dtype": torch.float32}
        network, report = network.from_pretrained(None, output_loading_info=True, **options)
    missing_keys = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if keys := sorted(key for key in missing_keys if not (is_encoder and key.startswith("pooler."))):
        kind = "encoder" if is_encoder else "classifier"
        raise InputError(f"{spec.label} is not a trained {kind}: it has no weights for {', '.join(keys[:3])}.")
    if spec.checkpoint and (keys := sorted(report["unexpected_keys"])):
        raise InputError(f"{spec.checkpoint} does not match the model, which lacks {', '.join(keys[:3])}.")
    mode, metadata = "L" if getattr(network.config, "num_channels", 3) == 1 else "RGB", {}
    if is_encoder and hasattr(network, "text_model"):
        load_tokenizer = partial(transformers.AutoTokenizer.from_pretrained, processor_source, revision=revision)
        metadata["encode_texts"] = partial(encode_texts, network, load_tokenizer)
    network = ImageTower(network, has_pooler=not missing_keys) if is_encoder else network
    if None not in (spec.size, spec.mean, spec.std, spec.channel_order):
        return network, metadata
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(processor_source, revision=revision)
    except OSError:  # A model that was saved without its processor takes size, mean and std from the user.
        return network, metadata
    return network, metadata | measure_preprocessing(
        lambda image: processor(image.convert(mode), return_tensors="pt")["pixel_values"][0],
        *(getattr(processor, key, None) for key in ("image_mean", "image_std")),
    )


def import_robustbench_utils() -> ModuleType:
    """Import RobustBench's loader. Release 1.1.1 imports `autoattack`, which is installed as `pyautoattack`."""
    with warnings.catch_warnings(action="ignore"):  # It uses deprecated parts of setuptools and torch.
        if "autoattack" not in sys.modules and not find_spec("autoattack") and find_spec("pyautoattack"):
            for part in ("", ".state"):
                sys.modules[f"autoattack{part}"] = import_extra(f"pyautoattack{part}", "robustbench")
        return import_extra("robustbench.utils", "robustbench")


def load_robustbench(spec: ModelSpec, name: str) -> NetworkWithMetadata:
    """Load a model of RobustBench's L∞ ImageNet leaderboard. These models normalize inside."""
    load_model, directory = import_robustbench_utils().load_model, get_cache_directory() / "robustbench"
    with redirect_stdout(sys.stderr):  # Some constructors print to stdout.
        network = load_model(name, model_dir=directory, dataset="imagenet", threat_model="Linf")
    if spec.checkpoint:
        Checkpoint(spec.checkpoint, spec.ema).load_weights(network)
    return network, {"size": 224, "mean": 0, "std": 1}
