"""Draw the README's image from a finished run.

dpo-lightning predict --config quick_swin_t.yaml --output runs/first
python docs/draw_result.py runs/first
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image
from timm.data import ImageNetInfo

import dpo_lightning as dpo

OUTPUT_FILE = Path(__file__).parent / "images" / "result.jpg"
IMAGE_COUNT = 6


def draw_result(run: dpo.Run) -> Figure:
    """Draw the first clean and adversarial images of `run`, with the last test model's ImageNet predictions."""
    rows = [row for row in run.read_rows() if row["split"] == "test"]
    victim = rows[-1]["model"]
    rows = [row for row in rows if row["model"] == victim][:IMAGE_COUNT]
    class_names = ImageNetInfo()
    figure = Figure(figsize=(1.7 * len(rows) + 0.3, 4.3), layout="constrained")
    figure.suptitle(f"Predictions of {victim}, a model that the attack never saw")
    grid = figure.subplots(2, len(rows), squeeze=False, subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
    versions = [("clean", "clean", "clean_pred"), ("adversarial", "images", "adv_pred")]
    for panels, (label, directory, column) in zip(grid, versions, strict=True):
        panels[0].set_ylabel(label, size="large")
        for panel, row in zip(panels, rows, strict=True):
            panel.imshow(Image.open(run.path / directory / f"{row['image']}.png"))
            name = class_names.index_to_description(row[column]).partition(",")[0]
            panel.set_xlabel(name, color="black" if row[column] == row["clean_pred"] else "firebrick")
    return figure


if __name__ == "__main__":
    draw_result(dpo.Run(sys.argv[1])).savefig(OUTPUT_FILE, dpi=130, pil_kwargs={"quality": 90})
