"""The loss on an encoder's embedding, which needs neither classes nor labels."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.forward import ModelOutput
from dpo_lightning.core.goal import Goal
from dpo_lightning.core.losses import CleanBatch, Loss, ModelRunner
from dpo_lightning.core.transforms.crop import Crop
from dpo_lightning.exceptions import InputError
from dpo_lightning.images.image_io import IMAGE_SUFFIXES, crop_and_resize, read_image

REFERENCE_NOISE = 0.01
"""The relative length of the noise on a clean embedding. Without it, the cosine has no gradient at the clean image."""


@dataclass(frozen=True)
class Embedding(Loss):
    """Lower the cosine to the clean image's embedding, or raise that to a target image's.

    The surrogate runs without its head. With an ensemble, the loss is the mean of the members' cosines.

    Args:
        target_image: An image file, or a directory with a file for each image, whose stem is that image's ID.
        crops: The number of the reference image's default `Crop`s that the steps use in turn, as in M-Attack (Li et
            al. 2025, arXiv:2503.10635). Each takes a forward pass. 0 uses the whole image.
    """

    target_image: str | None = None
    crops: int = 0
    _integer_limits = {"crops": (0, 10_000)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_image is not None:
            if not (path := Path(self.target_image).expanduser().absolute()).exists():
                raise InputError(f"Embedding's target_image {self.target_image} does not exist. Check the path.")
            object.__setattr__(self, "target_image", str(path))

    def __str__(self) -> str:
        """Omit the target's directory, since reports show this text."""
        return super().__str__().replace(str(self.target_image), Path(str(self.target_image)).name)

    def _list_files(self) -> dict[str, Path]:
        """Return the target files by image ID. A single file has an empty ID."""
        if not (path := Path(str(self.target_image))).is_dir():
            return {"": path}
        files: dict[str, Path] = {}
        for file in sorted(path.iterdir()):
            if file.suffix.lower() in IMAGE_SUFFIXES and (first := files.setdefault(file.stem, file)) != file:
                raise InputError(f"Embedding's target_image {path} has both {first.name} and {file.name}. Remove one.")
        return files

    @property
    def checksum(self) -> str | None:
        """A hash of the target images, for the run's identity."""
        files = self._list_files().items() if self.target_image else []
        hashes = [(name, hashlib.sha256(file.read_bytes()).hexdigest()) for name, file in files]
        return hashlib.sha256(repr(hashes).encode()).hexdigest()[:16] if hashes else None

    def _read_targets(self, copies: CopyBatch) -> Tensor:
        assert copies.host is not None
        files, targets = self._list_files(), list[Tensor]()
        for copy in copies.unbind():
            # The padding of a compiled batch is in no pool, and may take any target.
            is_padding = copy.image not in files and copy.image not in copy.pool.sorted_ids and bool(targets)
            if not (file := files.get(copy.image) or files.get("")) and not is_padding:
                raise InputError(f"Embedding's target_image {self.target_image} has no file such as {copy.image}.png.")
            targets.append(crop_and_resize(read_image(file), list(copies.size)) / 255 if file else targets[-1])
        return torch.stack(targets)

    def compute_reference(self, batch: CleanBatch) -> Tensor:
        """Return the unit embeddings of each image's reference, (B, crops or 1, width)."""
        if batch.goal.targets is not None and not self.target_image:
            raise InputError("With the loss Embedding, a target needs an image of it. Set its target_image.")
        images = self._read_targets(batch.copies).to(batch.images) if self.target_image else batch.images
        crop, copies, embeddings = Crop(), batch.copies.for_member(-1), []
        for index in range(max(1, self.crops)):
            draws = crop.draw_batch(replace(copies, index=copies.index + index))
            embeddings.append(
                F.normalize(batch.compute_logits(crop.apply_batch(images, draws) if self.crops else images))
            )
        reference, width = torch.stack(embeddings, 1), embeddings[0].shape[1]
        noise = copies.rng.normal(1, width) * (0 if self.target_image else REFERENCE_NOISE / math.sqrt(width))
        return F.normalize(reference + noise, dim=2)

    def compute_output(
        self, run_model: ModelRunner, images: Tensor, copies: CopyBatch, reference: Tensor
    ) -> ModelOutput:
        """Return the embeddings as the logits, and this step's reference as the only feature."""
        indices = (copies.step * copies.count + copies.index) % reference.shape[1]
        return ModelOutput(run_model(images).logits, [reference.take_along_dim(indices[:, None, None], 1)[:, 0]])

    def compute_loss(self, output: ModelOutput, goal: Goal, reference: Tensor) -> Tensor:
        cosines = (F.normalize(output.logits) * output.features[0]).sum(1)
        return cosines if self.target_image else -cosines
