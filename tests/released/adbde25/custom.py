from dataclasses import dataclass

import dpo_lightning as dpo


@dataclass(frozen=True)
class Darken(dpo.ImageTransform):
    strength: float = 0.3

    def draw(self, copy):
        return 1 - self.strength * float(copy.rng.random())

    def apply_one(self, image, draw):
        return image * draw
