"""The success criterion, which the attack and the scoring share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dpo_lightning.core.component import register_tree_node

MIN_LOG_ODDS = -50.0
"""The gradient of cross-entropy scales with exp(log odds). The clamp keeps it well above float32's underflow."""


@register_tree_node
@dataclass(frozen=True)
class Goal:
    """Success criterion of an attack: ground-truth `labels` and optional `targets`.

    Args:
        labels: Each image's class index, (B,). An untargeted attack succeeds on any other prediction.
        targets: Each image's target class, (B,). A targeted attack succeeds only on that prediction.

    Examples:
        >>> dpo.Goal(torch.tensor([0, 1])).is_success(torch.tensor([3, 1])).tolist()
        [True, False]
    """

    labels: Tensor
    targets: Tensor | None = None

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        return Goal(self.labels[rows], None if self.targets is None else self.targets[rows])

    def to(self, device: torch.device) -> "Goal":
        """Return an int64 copy on `device`. Autograd can save its tensors, even if the originals are inference ones."""
        targets = None if self.targets is None else self.targets.to(device, torch.long, copy=True)
        return Goal(self.labels.to(device, torch.long, copy=True), targets)

    @property
    def classes(self) -> Tensor:
        """The class that each image's loss is about, (B,): its target, or else its label."""
        return self.labels if self.targets is None else self.targets

    @property
    def sign(self) -> int:
        """1 if the attack raises the logit of `classes`, and -1 if it lowers it."""
        return -1 if self.targets is None else 1

    def select_class(self, values: Tensor) -> Tensor:
        """Return the entry of `classes`, (B,), from `values`, (B, classes)."""
        return values.gather(1, self.classes[:, None])[:, 0]

    def _mask_class(self, logits: Tensor) -> Tensor:
        return logits.scatter(1, self.classes[:, None], -torch.inf)

    def compute_log_odds(self, logits: Tensor) -> Tensor:
        """Compute log((1 - p) / p), (B,), where p is the softmax probability of `classes`."""
        return self._mask_class(logits).logsumexp(1) - self.select_class(logits)

    def compute_cross_entropy(self, logits: Tensor) -> Tensor:
        """Compute the cross-entropy of the label, or minus that of the target: float32, (B,)."""
        # As a softplus of the log odds. The usual form rounds the class's probability to 1 on confident images, which
        # drops its term from the gradient.
        odds = self.compute_log_odds(logits.float())
        return -self.sign * torch.nn.functional.softplus(odds.detach().clamp(min=MIN_LOG_ODDS) + (odds - odds.detach()))

    def compute_margin(self, logits: Tensor) -> Tensor:
        """Compute each image's distance past the decision boundary in logits, (B,). Positive means success."""
        return self.sign * (self.select_class(logits.float()) - self._mask_class(logits.float()).amax(1))

    def is_success(self, predictions: Tensor) -> Tensor:
        """Return whether each predicted class, (B,), meets the goal. A target equal to the label never does."""
        misclassified = predictions != self.labels
        return misclassified if self.targets is None else misclassified & (predictions == self.targets)
