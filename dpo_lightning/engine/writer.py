"""The callback that saves adversarial images as their batches finish."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import lightning.pytorch as pl

from dpo_lightning.data.dataset import map_in_threads
from dpo_lightning.data.sources import validate_output_directory
from dpo_lightning.engine.batches import Prediction, should_overlap_io
from dpo_lightning.exceptions import InputError
from dpo_lightning.images.image_io import read_image, to_tensor, write_png
from dpo_lightning.runs.reader import get_image_path


class ImageWriter(pl.Callback):
    """Saves each adversarial image as `<directory>/<id>.png`. On a GPU, a thread writes during the next batch.

    Args:
        directory: Where the images go. It is created if necessary.
        overwrite: Whether to replace a file that has other pixels. Otherwise such a file is an error.

    Examples:
        ```python
        trainer = lightning.Trainer(callbacks=[dpo.ImageWriter("out")])
        trainer.predict(dpo.TransferAttack("resnet50.a1_in1k"), dpo.ImageData("sample"))
        ```
    """

    def __init__(self, directory: str | Path, overwrite: bool = False) -> None:
        self.directory, self.overwrite = Path(directory).expanduser(), overwrite
        self._pending: list[Future[None]] = []

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Refuse a directory that holds the clean images."""
        if isinstance(source := getattr(trainer.datamodule, "source", None), str):  # type: ignore[attr-defined]
            validate_output_directory(source, self.directory)

    def on_predict_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        """Wait for the previous batch's files, and start writing this batch's."""
        self.on_predict_epoch_end(trainer, pl_module)
        if should_overlap_io(pl_module.device):
            executor = ThreadPoolExecutor(1, "writer")
            self._pending.append(executor.submit(self.write_batch, batch, outputs))
            executor.shutdown(wait=False)
        else:
            self.write_batch(batch, outputs)

    def on_predict_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Wait for the pending write, and raise its exception if it failed."""
        for future in self._pending:
            future.result()
        self._pending = []

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        """Finish the pending write, so that an interruption loses only the batch in progress."""
        wait(self._pending)
        self._pending = []

    def write_batch(self, batch: Any, prediction: Prediction) -> None:
        """Write the files of one batch.

        Raises:
            InputError: If a file exists with other pixels, and `overwrite` is false.
        """

        def write_image(row: int) -> None:
            path, pixels = get_image_path(self.directory, prediction.ids[row]), prediction.images[row]
            if not self.overwrite and path.exists() and not to_tensor(read_image(path)).equal(pixels):
                raise InputError(f"{path} holds another image. Choose another directory, or pass overwrite=True.")
            write_png(path, pixels)

        map_in_threads(write_image, range(len(prediction.ids)))
