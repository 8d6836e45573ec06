"""Short names of models and attacks, for tables and files."""

import re
from collections import Counter
from collections.abc import Sequence

from dpo_lightning.runs.config import hash_config

ARCHITECTURES = {
    r"resnet(\d+)": r"ResNet-\1", r"wide_resnet(\d+)_2": r"WRN-\1", r"densenet(\d+)": r"DenseNet-\1",
    r"vgg(\d+)": r"VGG-\1", r"efficientnet_b(\d)": r"EfficientNet-B\1", r"xception(\d+)": r"Xception-\1",
    r"mobilenet_?v(\d)(_100)?": r"MobileNet-v\1", r"inception_v(\d)": r"Inception-v\1",
    "inception_resnet_v2": "IncRes-v2", "regnetx_032": "RegNetX-3.2GF",
    r"vit_([TSBL])_patch(\d+)_224": r"ViT-\1/\2", r"deit_([TSB])_patch16_224": r"DeiT-\1",
    r"beit_([BL])_patch16_224": r"BEiT-\1", r"swin_([TSBL])_patch4_window7_224": r"Swin-\1",
    r"convnext_([TSBL])": r"ConvNeXt-\1", r"visformer_([TS])": r"Visformer-\1", "pit_b_224": "PiT-B",
    "xcit_S_12_p16_224": "XCiT-S", "poolformer_m36": "PoolFormer-M36", "convformer_b36": "ConvFormer-B36",
    "caformer_m36": "CAFormer-M36",
}  # fmt: skip
"""Patterns of architecture names in which `tiny`, `small`, `base` and `large` are replaced by their initials."""
CONFIGS = {
    "mi": "MI-FGSM", "ni": "NI-FGSM", "vmi": "VMI-FGSM", "gi": "GI-FGSM", "admix": "Admix", "decowa": "DeCoWA",
    "ghost": "Ghost", "linbp": "LinBP", "logit": "Logit", "logit_margin": "Logit margin", "fast_r50": "Fast",
    "quick_r50": "Quick", "strong_r50": "Strong", "targeted_r50": "Targeted", "mix": "Mix",
    "quick_vit_s16": "Quick (ViT)", "quick_r50_vit_s16": "Quick (CNN and ViT)", "quick_swin_t": "Quick (Swin)",
    "fast_swin_t": "Fast (Swin)", "strong_swin_t": "Strong (Swin)", "targeted_swin_t": "Targeted (Swin)",
    "m_attack": "M-Attack",
}  # fmt: skip
DEFENCES = {
    "": "No defence", "jpeg": "JPEG", "bits": "Bit depth", "resize_pad": "Resize and pad",
    "distillation": "Feature distillation", "smoothing": "Smoothing",
}  # fmt: skip


def format_defence(defence: str) -> str:
    """Format a chain of defences, such as `JPEG (75) + Bit depth (4)`. A user's function keeps its import path."""
    steps = [step.split(":") for step in defence.split("+")]
    return " + ".join(
        DEFENCES[name] + f" ({', '.join(values)})" * bool(values) if name in DEFENCES else ":".join([name, *values])
        for name, *values in steps
    )


def _shorten_label(label: str) -> str:
    if match := re.fullmatch(r"robustbench:([A-Za-z]+\d{4})[^+@]*(.*)", label):
        return match[1] + match[2]
    if match := re.fullmatch(r"(?:torchvision:)?(\w+)(?:[./]\w+)?([+@].*)?", label):
        architecture = re.sub(r"_(tiny|small|base|large)", lambda size: f"_{size[1][0].upper()}", match[1])
        for pattern, template in ARCHITECTURES.items():
            if found := re.fullmatch(pattern, architecture):
                return found.expand(template) + (match[2] or "")
    # Any other library model loses the owner of its repository, or the tag of its weights.
    return re.sub(r"^(hf|hf-hub):[\w.-]+/|(?<=\w)\.\w+_in1k\b", "", label)


def shorten_model_labels(labels: Sequence[str]) -> dict[str, str]:
    """Map each label to a name such as `ResNet-50`. Labels that would get the same name stay as they are."""
    names = {label: _shorten_label(label) for label in labels}
    counts = Counter(names.values())
    return {label: name if counts[name] == 1 else label for label, name in names.items()}


def get_bundled_attack_name(stem: str) -> str:
    """Return the name of a bundled attack config, such as `BSR` for `bsr` and `BSR (tuned)` for `bsr_r50`."""
    if stem in CONFIGS:
        return CONFIGS[stem]
    if match := re.fullmatch(r"(admix|ssim|stm|bsr)_(r50|vit_s16|ens_cnns|ens_vits)", stem):
        return f"{get_bundled_attack_name(match[1])} (tuned)"
    return stem if "_" in stem else stem.upper()


def to_filename(text: str) -> str:
    """Return a portable file name. A hash keeps different texts apart where characters are replaced."""
    name = re.sub(r"[^A-Za-z0-9_.+-]+", "_", text).strip(".")[:60]
    return name if name == text else f"{name}-{hash_config(text)[:6]}"
