"""Which label-free objective transfers best from an ImageNet surrogate to classifiers with other classes.

The victims are linear heads on frozen backbones, trained on coarse groups of the photos' ImageNet labels. A language
model assigned the labels to the groups. Each image is scored by the heads of the folds that it did not train.
"""

import argparse

import torch
import torch.nn.functional as F
from common import (
    DEVICE,
    EFFICIENTNET,
    R18,
    VIT,
    describe_hardware,
    load_classifier,
    load_images,
    prepare_surrogate,
    run_dpo_attack,
)
from printing import print_header, print_row

from dpo_lightning import BSR, Attack, CrossEntropy, Logit, LogitDistance, Margin
from dpo_lightning.metrics.intervals import compute_mean_rate, compute_rate_difference
from dpo_lightning.metrics.patterns import format_difference
from dpo_lightning.reporting.formatting import format_rate

FOLD_COUNT = 5
LOSSES = [CrossEntropy(), Logit(), Margin(temperature=4.0), LogitDistance()]
COARSE_CLASSES = {
    "bird": [*range(7, 25), *range(80, 101), *range(127, 147)],
    "mammal": [*range(101, 107), *range(147, 300), *range(330, 389)],
    "other_animal": range(398),
    "food_or_plant": [*range(924, 970), *range(984, 999)],
    "vehicle": [
        403, 404, 405, 407, 408, 417, 436, 444, 466, 468, 472, 484, 510, 511, 537, 547, 554, 555, 561, 565, 569, 573,
        575, 576, 586, 595, 603, 609, 612, 625, 627, 628, 654, 656, 661, 665, 670, 671, 675, 690, 693, 694, 705, 717,
        724, 734, 751, 757, 779, 780, 802, 803, 812, 814, 817, 820, 829, 833, 847, 864, 866, 867, 870, 871, 874, 880,
        895, 913, 914,
    ],
    "building_or_landscape": [
        410, 425, 437, 442, 449, 454, 460, 467, 483, 497, 498, 500, 525, 536, 538, 562, 580, 582, 624, 634, 649, 663,
        668, 672, 682, 698, 706, 718, 727, 762, 788, 821, 825, 832, 835, 839, 853, 860, 863, 865, 873, 888, 900, 912,
        915, 970, *range(972, 981),
    ],
    "object": range(1000),
}  # fmt: skip
"""The ImageNet indices of each coarse class. The first match counts."""


def get_coarse_labels(labels):
    groups = list(COARSE_CLASSES.values())
    indices = [next(index for index, group in enumerate(groups) if label in group) for label in labels.tolist()]
    return torch.tensor(indices, device=DEVICE)


def load_backbone(name):
    """Return a module that maps images in [0, 1] to pooled features."""
    classifier = load_classifier(name)
    classifier.network.reset_classifier(0)
    return classifier


@torch.no_grad()
def apply_model(model, pixels):
    return torch.cat([model(batch / 255) for batch in pixels.split(8)])


def train_head(features, labels):
    """Fit a multinomial logistic regression with an L2 penalty of half the squared weights."""
    head = torch.nn.Linear(features.shape[1], len(COARSE_CLASSES), device=DEVICE)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        loss = F.cross_entropy(head(features), labels, reduction="sum") + head.weight.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return head.requires_grad_(False)


class CrossValidatedVictim:
    """Classifies image i with the head that was trained without fold i mod `FOLD_COUNT`."""

    def __init__(self, name, pixels, labels):
        self.backbone, self.labels = load_backbone(name), labels
        self.folds = torch.arange(len(labels), device=DEVICE) % FOLD_COUNT
        features = apply_model(self.backbone, pixels)
        masks = [self.folds != fold for fold in range(FOLD_COUNT)]
        self.heads = [train_head(features[mask], labels[mask]) for mask in masks]
        self.is_clean_correct = ~self.find_errors(features)

    def find_errors(self, features):
        """`features` are those of the first images."""
        predictions = torch.stack([head(features).argmax(1) for head in self.heads])
        return (predictions.gather(0, self.folds[None, : len(features)])[0] != self.labels[: len(features)]).cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="nips17")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--attacked", type=int, help="the number of leading images to attack; all train the heads")
    parser.add_argument("--surrogate", default=R18)
    parser.add_argument("--passes", type=int, default=10, help="T, plus the loss's passes over the clean image")
    parser.add_argument("--copies", type=int, default=1)
    options = parser.parse_args()
    torch.manual_seed(0)
    pixels, labels = load_images(options.source, options.images, repeat=False)
    labels = get_coarse_labels(labels)
    victims = [CrossValidatedVictim(name, pixels, labels) for name in (EFFICIENTNET, VIT)]
    pixels = pixels[: options.attacked]
    mask = torch.stack([victim.is_clean_correct[: len(pixels)] for victim in victims]).numpy()
    predictions = apply_model(load_classifier(options.surrogate), pixels).argmax(1)
    print(describe_hardware())
    print("Images:", dict(zip(COARSE_CLASSES, labels.bincount(minlength=len(COARSE_CLASSES)).tolist(), strict=True)))
    print("Clean-correct images:", mask.sum(1).tolist())
    print_header("Loss", "Gradients", EFFICIENTNET, VIT, "Mean", "Against the first")
    baseline = None
    for loss in LOSSES:
        attack = Attack(BSR(), steps=options.passes - loss.setup_passes, copies=options.copies, loss=loss)
        surrogate = prepare_surrogate(options.surrogate, attack)
        spans = [slice(start, start + 8) for start in range(0, len(pixels), 8)]
        outputs = [run_dpo_attack(surrogate, attack, pixels[span], predictions[span], span.start) for span in spans]
        images = torch.cat([output.images for output in outputs])
        hits = torch.stack([victim.find_errors(apply_model(victim.backbone, images)) for victim in victims]).numpy()
        baseline = hits if baseline is None else baseline
        rates = [f"{model_hits[model_mask].mean():.1%}" for model_hits, model_mask in zip(hits, mask, strict=True)]
        mean = format_rate(compute_mean_rate(hits, mask)._asdict(), counts=False)
        difference = "" if hits is baseline else format_difference(compute_rate_difference(hits, baseline, mask))
        print_row(loss, attack.cost, *rates, mean, difference)


if __name__ == "__main__":
    main()
