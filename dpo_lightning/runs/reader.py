"""The paths of a run directory, and validated reading of its files."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dpo_lightning.core.goal import Goal
from dpo_lightning.core.pixels import hash_image
from dpo_lightning.data.dataset import ImageSet
from dpo_lightning.data.holdout import TuningRecord
from dpo_lightning.data.sources import MANIFEST_FILENAME
from dpo_lightning.exceptions import InputError
from dpo_lightning.files import read_csv
from dpo_lightning.images.image_io import read_image, to_tensor
from dpo_lightning.runs import edits
from dpo_lightning.runs.config import relocate_paths
from dpo_lightning.runs.journal import Journal, Records, read_records
from dpo_lightning.runs.migration import migrate_manifest, migrate_records, migrate_summary
from dpo_lightning.runs.results_file import SWEEP_COLUMNS, count_sweep_rows, format_row
from dpo_lightning.runs.schema import FORMAT, RATE_KEYS, RATE_KINDS, Manifest
from dpo_lightning.runs.store import ResultStore
from dpo_lightning.runs.summary import Scores, collect_scores, iterate_result_rows
from dpo_lightning.runs.worst_cases import collect_worst_scores, iterate_worst_rows


class DamagedFileError(InputError):
    """A run's JSON file cannot be read."""


@contextmanager
def _read_versioned_json(path: Path, remedy: str) -> Iterator[Any]:
    """Yield the content of a JSON file. A missing key or a wrong type within the block raises `InputError`."""
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise InputError(
                f"{path.parent} has format {content['format']}, and this release reads up to {FORMAT}. "
                "Upgrade dpo-lightning."
            )
        yield content
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it has no key {error}" if isinstance(error, KeyError) else error
        raise DamagedFileError(f"{path} is damaged, or was not written by dpo-lightning ({cause}). {remedy}") from error


def _require_keys(section: Mapping[str, Any], *keys: str) -> None:
    for key in set(keys) - section.keys():
        raise KeyError(key)


def _validate_summary(summary: Mapping[str, Any], manifest: Manifest) -> None:
    _require_keys(summary, "command", "settings", "models", "notes", "versions", "devices", "gradients")
    _require_keys(summary["data"], "images", "classes", "class_names", "labels")
    if summary["command"] != manifest.command:
        raise ValueError(f"it describes a run of `{summary['command']}`")
    if not manifest.saves_images:
        return
    _require_keys(summary, "audit" if manifest.command == "audit" else "key", "perturbation")
    for entry in (*summary["models"], *summary["zoos"].values()):
        for kind in RATE_KINDS:
            _require_keys(entry[kind], *RATE_KEYS)


class RunReader:
    """Reads a run without locking it. The constructor does not access the disk."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.images = self.path / "images"
        self.clean = self.path / "clean"
        self.journal = self.path / "journal"
        self.figures = self.path / "figures"
        self.config_file = self.path / "config.yaml"
        self.results_file = self.path / "results.csv"
        self.summary_file = self.path / "summary.json"
        self._manifest_file = self.path / MANIFEST_FILENAME

    @property
    def has_manifest(self) -> bool:
        """Whether the path is a run directory."""
        return self._manifest_file.is_file()

    def read_manifest(self) -> Manifest:
        """Read `run.json`, or raise `InputError` if it is missing, damaged or of a newer format."""
        if not self.has_manifest:
            raise InputError(f"{self.path} is not a run directory: it has no {MANIFEST_FILENAME}. Check the path.")
        remedy = "Restore it, or repeat the run's command with --overwrite or with another --output."
        with _read_versioned_json(self._manifest_file, remedy) as content:
            manifest = Manifest.from_json(migrate_manifest(content))
            _require_keys(manifest.identity["data"], "size", "fingerprint")
            image_count = len(manifest.images) + len(manifest.tuning_ids)
            if image_count != (expected_count := manifest.identity["data"]["images"]):
                raise ValueError(f"it lists {image_count} of {expected_count} images")
            return manifest

    def read_summary(self) -> dict[str, Any]:
        """Read `summary.json`, or raise `InputError` if the run is unfinished or the file is damaged."""
        manifest = self.read_manifest()
        remedy = f"Repeat its `{manifest.command}` command"
        if not self.summary_file.is_file():
            raise InputError(f"The run in {self.path} has not finished. {remedy} to resume it.")
        with _read_versioned_json(self.summary_file, f"{remedy}, which writes it again.") as summary:
            _validate_summary(summary, manifest)
            if summary["data"]["images"] != len(manifest.images):
                raise InputError(f"The run in {self.path} has not finished its added images. {remedy} to resume it.")
            return migrate_summary(summary, self._collect_scores)

    def _read_records(self) -> Records:
        return migrate_records(read_records(self.journal), self.read_manifest())

    def read_store(self) -> ResultStore:
        """Read the journal without taking the lock."""
        return ResultStore(Journal(self.journal, self._read_records()))

    def read_member_configs(self) -> list[tuple[str, Any]]:
        """Return the split and the config of each scored model. Its paths follow a project that has moved."""
        members = self.read_store().get_members()
        return [(split, relocate_paths(config, self.path)) for (split, _), config in members.items()]

    def _load_images(self, summary: Mapping[str, Any], store: ResultStore) -> tuple[ImageSet, Goal]:
        manifest, record = self.read_manifest(), store.get_goal()
        ids, files, digests = map(list, zip(*manifest.images, strict=True))
        goal = Goal(torch.tensor(record.labels), None if record.targets is None else torch.tensor(record.targets))
        goal = goal[torch.tensor(store.find_goal_indices(ids))]
        labels = goal.labels.tolist() if summary["data"]["labels"] == "data" else None

        def read_clean_image(index: int) -> Tensor:
            return read_saved_image(self.clean, ids[index], digests[index])

        images = ImageSet(ids, files, labels, None, manifest.identity["data"]["size"], read_clean_image, digests)
        images.tuned_on = TuningRecord().extend([], [], summary.get("tuning_models", []))
        return images, goal

    def read_images(self) -> tuple[ImageSet, Goal]:
        """Return the clean images that the results cover and their goal, without the data source."""
        return self._load_images(self.read_summary(), self.read_store())

    def _collect_scores(self, summary: Mapping[str, Any], ids: Sequence[str] | None = None) -> list[Scores]:
        images, goal = self._load_images(summary, store := self.read_store())
        indices = [images.indices[image_id] for image_id in ids or images.ids]
        if "audit" in summary:
            return collect_worst_scores(store, images, goal, indices, summary["audit"]["models"])
        model_keys = [(model["split"], model["model"]) for model in summary["models"]]
        return collect_scores(store, images, goal, summary.get("surrogate", []), summary["key"], indices, model_keys)

    def read_scores(self, ids: Sequence[str] | None = None) -> list[Scores]:
        """Read from the journal the scores of each model of the summary, on the images `ids` or on all images."""
        return self._collect_scores(self.read_summary(), ids)

    def read_rows(self) -> list[dict[str, str]]:
        """Return the rows of `results.csv` as the run wrote them. Those of an edited file come from the journal.

        Raises:
            InputError: If the journal is incomplete, or the file of a sweep is missing or edited.
        """
        summary, path = self.read_summary(), self.results_file
        if not summary["models"]:
            return []
        if path.is_file() and not edits.is_edited(self.path, path):
            return read_csv(path)
        if "sweep" not in summary:
            images, goal = self._load_images(summary, store := self.read_store())
            if "audit" in summary:
                return list(map(format_row, iterate_worst_rows(store, images, self._collect_scores(summary))))
            records = store.get_attacks(summary["key"], images.ids)
            return list(map(format_row, iterate_result_rows(images, goal, records, self._collect_scores(summary))))
        # The journal does not say which attack is which cell of a sweep. Release 0.1.0 recorded no checksums.
        with suppress(FileNotFoundError, UnicodeDecodeError, AttributeError, csv.Error):
            rows = read_csv(path) if path.name not in edits.read_checksums(self.path) else []
            if len(rows) == count_sweep_rows(summary) and list(rows[0]) == SWEEP_COLUMNS:
                return rows
        raise InputError(f"{path} is missing or was edited. Repeat the run's command, which writes it again.")


def get_image_path(directory: Path, image_id: str) -> Path:
    """Return the path of an image in a run's `images` or `clean` directory."""
    return directory / f"{image_id}.png"


def read_saved_image(directory: Path, image_id: str, expected_digest: str) -> Tensor:
    """Read an image that a run stored, as uint8 (3, H, W).

    Raises:
        InputError: If the file is unreadable, or its pixels do not hash to `expected_digest`.
    """
    path = get_image_path(directory, image_id)
    hint = "Restore it, or delete it and repeat the command that made the run."
    try:
        pixels = to_tensor(read_image(path))
    except InputError as error:
        raise InputError(f"{error}. {hint}") from error
    if hash_image(pixels) != expected_digest:
        raise InputError(f"{path} was changed after the run saved it. {hint}")
    return pixels
