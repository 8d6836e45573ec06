"""What consecutive runs in one process share: images, models, and the results on the clean images."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from dpo_lightning.core.protocol import BaseAttack
from dpo_lightning.data.dataset import ImageSet
from dpo_lightning.engine.batches import get_probe_images
from dpo_lightning.engine.datamodule import ImageData
from dpo_lightning.engine.label_space import list_chosen_victims
from dpo_lightning.engine.model_cache import ModelCache
from dpo_lightning.engine.module import TransferAttack
from dpo_lightning.engine.surrogate import Surrogate
from dpo_lightning.models.zoo import Zoo


@dataclass(frozen=True)
class CachedSurrogate:
    """A loaded `surrogate` and the `key` of its options. `predictions` maps a clean image's digest to its class."""

    key: tuple[object, ...]
    surrogate: Surrogate
    predictions: dict[str, int] = field(default_factory=dict)
    _valid_structures: set[Hashable] = field(default_factory=set)

    def validate_components(self, attack: BaseAttack) -> None:
        """Raise `InputError` if a refinement or a layer name of `attack` does not fit the surrogate."""
        if attack.structure_key not in self._valid_structures:
            self.surrogate.refine_members(attack)
            self._valid_structures.add(attack.structure_key)


class RunCache:
    """Loads each data set, surrogate and zoo model once. Runs on the same device can share a cache.

    Attributes:
        models: The zoo models, with their scores on the clean images.
    """

    def __init__(self, device: torch.device) -> None:
        self.models = ModelCache(device)
        self._device = device
        self._images: dict[tuple[ImageData, str], ImageSet] = {}
        self._surrogates: list[CachedSurrogate] = []

    def load_data(self, data: ImageData, zoo: Zoo) -> ImageSet:
        """Return the images of `data`, which is recognized by identity, at the size that suits `zoo` if it has none."""
        size = data.size or self.models.networks.find_common_size(list_chosen_victims(zoo))
        if (key := (data, str(size))) not in self._images:
            self._images[key] = data.load_images(victim_size=size)
        return self._images[key]

    def load_surrogate(self, model: TransferAttack, images: ImageSet) -> CachedSurrogate:
        """Return the surrogate of `model`, without checking that the attack's components fit it."""
        probe_images = get_probe_images(images)
        probe_digests = [images.digests[images.indices[image_id]] for image_id in images.sorted_ids[:2]]
        key = (model.specs, model.precision, model.compile_option, probe_digests)
        for entry in self._surrogates:
            if entry.key == key:
                return entry
        self._surrogates.append(CachedSurrogate(key, model.load_surrogate(probe_images.to(self._device))))
        return self._surrogates[-1]

    def release_surrogates(self) -> None:
        """Free the memory of the loaded surrogates."""
        self._surrogates.clear()
