"""A run directory: its paths, its lock, and the check that a run may resume in it."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from dpo_lightning.core.goal import Goal
from dpo_lightning.core.pixels import hash_image
from dpo_lightning.data.dataset import ImageSet
from dpo_lightning.data.holdout import TuningRecord
from dpo_lightning.data.image_io import read_image, to_tensor
from dpo_lightning.data.sources import MANIFEST_FILENAME
from dpo_lightning.exceptions import InputError, VictimError, format_bullet_list
from dpo_lightning.files import read_csv, write_json
from dpo_lightning.models.probes import find_changed_probes
from dpo_lightning.runs import edits, ownership
from dpo_lightning.runs.config import hash_config, relocate_paths
from dpo_lightning.runs.identity import PROBES_KEY, describe_changes, get_exact_identity
from dpo_lightning.runs.journal import Journal, Records, read_records
from dpo_lightning.runs.migration import migrate_manifest, migrate_summary
from dpo_lightning.runs.results_file import SWEEP_COLUMNS, count_sweep_rows, format_row
from dpo_lightning.runs.schema import FORMAT, IMPLICIT_SAMPLER_VERSION, RATE_KEYS, RATE_KINDS, SAMPLER_KEY, Manifest
from dpo_lightning.runs.store import ResultStore
from dpo_lightning.runs.summary import Scores, collect_scores, iterate_result_rows

OVERWRITE_HINT = "Choose another --output, or pass --overwrite to replace the run."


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
        raise InputError(f"{path} is damaged, or was not written by dpo-lightning ({cause}). {remedy}") from error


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
    _require_keys(summary, "key", "perturbation")
    for entry in (*summary["models"], *summary["zoos"].values()):
        for kind in RATE_KINDS:
            _require_keys(entry[kind], *RATE_KEYS)


def get_default_directory(name_parts: Sequence[str], identity: Mapping[str, Any]) -> Path:
    """Return a path under `runs/` that depends on the identity, so that a repeated command resumes.

    Probes cannot be hashed, so runs that differ only in them get the suffixes `-2`, `-3` and so on.
    """
    name = "-".join(re.sub(r"\W+", "_", part)[:40] for part in name_parts)
    items = get_exact_identity(identity).items()
    name += f"-{hash_config(dict(item for item in items if item != (SAMPLER_KEY, IMPLICIT_SAMPLER_VERSION)))[:8]}"

    def is_usable(path: Path) -> bool:
        if not (identity.get(PROBES_KEY) and (directory := RunDirectory(path)).has_manifest):
            return True
        return not find_changed_probes(directory.read_manifest().identity.get(PROBES_KEY, {}), identity[PROBES_KEY])

    return next(filter(is_usable, (Path("runs", f"{name}-{number}" if number > 1 else name) for number in count(1))))


class RunDirectory:
    """The paths and the lock of a run. The constructor does not access the disk."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.images = self.path / "images"
        self.clean = self.path / "clean"
        self.journal = self.path / "journal"
        self.candidates = self.path / "candidates"
        self.figures = self.path / "figures"
        self.config_file = self.path / "config.yaml"
        self.results_file = self.path / "results.csv"
        self.summary_file = self.path / "summary.json"
        self._manifest_file = self.path / MANIFEST_FILENAME
        self._lock_file = self.path / ".lock"
        self._lock = FileLock(self._lock_file)
        self._backup = ownership.Backup(self.path)
        self._created_directory = False
        self._created_lock_file = False
        self._created_manifest = False

    @property
    def has_manifest(self) -> bool:
        """Whether the path is a run directory."""
        return self._manifest_file.is_file()

    @property
    def has_started(self) -> bool:
        """Whether a run has passed validation here. It writes its config before any other output."""
        return self.has_manifest and bool(ownership.list_result_files(self.path))

    def read_manifest(self) -> Manifest:
        """Read `run.json`, or raise `InputError` if it is missing, damaged or of a newer format."""
        if not self.has_manifest:
            raise InputError(f"{self.path} is not a run directory: it has no {MANIFEST_FILENAME}. Check the path.")
        remedy = "Restore it, or run the command with another --output."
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
            return migrate_summary(summary, self._collect_scores)

    def read_store(self) -> ResultStore:
        """Read the journal without taking the lock."""
        return ResultStore(Journal(self.journal, read_records(self.journal)))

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
        if "key" in summary:
            images, goal = self._load_images(summary, store := self.read_store())
            records = store.get_attacks(summary["key"], images.ids)
            return list(map(format_row, iterate_result_rows(images, goal, records, self._collect_scores(summary))))
        # The journal does not say which attack is which cell of a sweep. Release 0.1.0 recorded no checksums.
        with suppress(FileNotFoundError, UnicodeDecodeError, AttributeError, csv.Error):
            rows = read_csv(path) if path.name not in edits.read_checksums(self.path) else []
            if len(rows) == count_sweep_rows(summary) and list(rows[0]) == SWEEP_COLUMNS:
                return rows
        raise InputError(f"{path} is missing or was edited. Repeat the run's command, which writes it again.")

    def _lock_directory(self) -> None:
        """Take the lock, which ends with the process at the latest, and clean up after a killed run."""
        # Locking truncates the file.
        if self._lock_file.is_symlink() or (self._lock_file.exists() and self._lock_file.stat().st_size):
            self._refuse_collisions([self._lock_file])
        self._created_lock_file = not self._lock_file.exists()
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another run is using {self.path}. Wait for it, or choose another --output.") from None
        self._restore_backup()
        if self.has_manifest:
            for path in ownership.list_temporary_files(self.path):
                path.unlink()

    def _refuse_collisions(self, paths: Sequence[Path]) -> None:
        if paths:
            names = ", ".join(sorted(path.relative_to(self.path).as_posix() for path in paths)[:10])
            raise InputError(
                f"A run in {self.path} would overwrite its {names}, which no run wrote. "
                "Move those files, or choose another --output."
            )

    def acquire_lock(self) -> Records:
        """Lock a finished run in order to extend it, and return its journal records.

        Raises:
            InputError: If the directory is locked, or the journal lacks scores that the summary lists.
        """
        self._lock_directory()
        records, summary = read_records(self.journal), self.read_summary()
        if "key" in summary:
            ResultStore(Journal(self.journal, records)).validate_members(
                summary["key"],
                [image.id for image in self.read_manifest().images],
                {(model["split"], model["model"]): model["success"]["total"] for model in summary["models"]},
            )
        return records

    def _delete_run(self) -> None:
        if self.has_manifest:
            edited = {path for path in ownership.list_derived_files(self.path) if edits.is_edited(self.path, path)}
            paths = set(ownership.list_run_files(self.path, self.read_manifest())) - edited
            ownership.delete_files(self.path, [*paths, self._manifest_file])

    def _restore_backup(self) -> None:
        if self._backup.is_complete:
            self._delete_run()
        self._backup.restore()

    def discard_backup(self) -> bool:
        """Delete the unedited files of the run that this one overwrites, and return whether there was one."""
        if self._backup.is_complete:
            edits.copy_edited_files(self._backup.path, ownership.list_derived_files(self._backup.path), self.path)
        return self._backup.discard()

    @contextmanager
    def preserve_edits(self) -> Iterator[None]:
        """Write derived files in this context. An edited file that is replaced is kept as a copy."""
        with edits.preserve_edits(self.path, ownership.list_result_files(self.path)) as paths:
            try:
                yield
            finally:
                paths += ownership.list_result_files(self.path)

    def delete_candidates(self) -> None:
        """Delete the run's images under `candidates/`."""
        ownership.delete_files(self.path, ownership.list_candidate_images(self.path, self.read_manifest()))

    @contextmanager
    def release_on_exit(self) -> Iterator[None]:
        """Release the lock after the block. If a new run fails before it has started, restore the directory."""
        try:
            yield
        except BaseException as error:
            is_invalid_input = isinstance(error, InputError) and not isinstance(error, VictimError)
            if self._created_manifest and self._backup.is_complete:
                self._restore_backup()
            elif self._created_manifest and is_invalid_input and not self.has_started:
                self._delete_run()
                if self._created_lock_file:
                    self._lock_file.unlink(missing_ok=True)
                if self._created_directory and not any(self.path.iterdir()):
                    self.path.rmdir()
            raise
        else:
            if self._created_manifest:
                self.discard_backup()
        finally:
            self._lock.release()

    def create_or_resume(self, manifest: Manifest, overwrite: bool = False) -> Records:
        """Lock the directory for the run that `manifest` describes, and return its journal records.

        Args:
            manifest: The run.
            overwrite: Whether to replace a stored run. It is restored on a failure before `discard_backup`.

        Raises:
            InputError: If the directory is locked, holds a different run, or holds files that no run wrote under
                names that this run uses.
        """
        if self.path.is_file():
            raise InputError(f"--output must be a directory, but {self.path} is a file.")
        self._created_directory = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        if self.has_manifest:
            self.read_manifest()
        elif not self._backup.path.exists():
            self._refuse_collisions([p for p in self.path.iterdir() if p.name.lower() in ownership.RESERVED_NAMES])
        subdirectories = [self.path / name for name in ownership.SUBDIRECTORIES]
        self._refuse_collisions([path for path in subdirectories if path.is_symlink() or path.is_file()])
        self._lock_directory()
        if self.has_manifest:
            conflict = self.describe_conflict(manifest)
            if conflict is None and not overwrite:
                return read_records(self.journal)
            # A run that stopped during validation must not block its corrected command.
            if self.has_started and not overwrite:
                raise InputError(conflict)
            own_paths = ownership.list_run_files(self.path, self.read_manifest())
            self._refuse_collisions(list(set(ownership.list_images(self.path, manifest)) - set(own_paths)))
            self._backup.create(own_paths)
        self._created_manifest = True
        write_json(self._manifest_file, manifest.to_json())
        return {}

    def describe_conflict(self, manifest: Manifest) -> str | None:
        """Return why the stored run cannot resume as `manifest`, or None if it can."""
        stored, current = (migrate_manifest(item.to_json())["identity"] for item in (self.read_manifest(), manifest))
        if SAMPLER_KEY in current and stored.setdefault(SAMPLER_KEY, IMPLICIT_SAMPLER_VERSION) != current[SAMPLER_KEY]:
            return (
                f"{self.path} was started with sampler version {stored[SAMPLER_KEY]}, and this release has version "
                f"{current[SAMPLER_KEY]}, which draws different random transforms. The run cannot resume. "
                f"{OVERWRITE_HINT} `report` and `evaluate` still open it if it has finished."
            )
        if not (changes := describe_changes(stored, current)):
            return None
        message = f"{self.path} holds a run with other settings, code, models or data. {OVERWRITE_HINT}"
        if zoo_changes := [line for line in changes if line.startswith("zoo")]:
            message += " To score its images on more models, use `evaluate`."
        return message + format_bullet_list(line for line in changes if not (zoo_changes and line.startswith("victim")))


def get_image_path(directory: Path, image_id: str) -> Path:
    """Return the path of an image in a run's `images`, `clean` or candidate directory."""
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
