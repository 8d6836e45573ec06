"""The named groups of models, and the paper's models and tuned values from `paper.yaml`."""

from pathlib import Path
from typing import Any

import yaml

from dpo_lightning.core.transforms import Transform
from dpo_lightning.exceptions import InputError

PAPER: dict[str, Any] = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
GROUPS: dict[str, list[str]] = {
    "compact_validation": ["efficientnet_b0.ra_in1k", "vit_small_patch16_224.augreg_in21k_ft_in1k"],
    "compact_test": ["resnet18.a1_in1k", "convnext_base.fb_in22k_ft_in1k"],
    "swin_t": ["swin_tiny_patch4_window7_224.ms_in1k"],
    "none": [],
    **PAPER["surrogates"],
    **PAPER["zoos"],
}
GROUPS["compact_six"] = [
    *GROUPS["compact_validation"],
    *GROUPS["compact_test"],
    "deit_small_patch16_224.fb_in1k",
    *GROUPS["swin_t"],
]


def paper_values(transform: type[Transform], surrogate: str, column: str) -> dict[str, float]:
    """Return a cell of the paper's Table 2 as keyword arguments: `BSR(**paper_values(BSR, "r50", "U10"))`.

    Args:
        transform: Admix, SSIM, STM or BSR.
        surrogate: r50, vit_s16, ens_cnns or ens_vits.
        column: U2, U10, U50 or U100 for untargeted attacks of that many steps, or T200 for targeted.

    Raises:
        InputError: If the table has no such cell.
    """
    entry: Any = PAPER["tuned"]
    for key in (transform.__name__, surrogate, column):
        if key not in entry:
            raise InputError(
                f"The paper's Table 2 has no values for {transform.__name__} on {surrogate} at {column}: "
                f"in place of {key} it has {', '.join(entry)}. Use --preset=official, or find values with `optimize`."
            )
        entry = entry[key]
    return dict(zip(transform.ranges, entry, strict=True))
