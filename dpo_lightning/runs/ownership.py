"""Which files in a directory belong to a run. No other file is replaced or deleted."""

import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dpo_lightning.files import TEMPORARY_SUFFIX
from dpo_lightning.runs.schema import Manifest

SUBDIRECTORIES = ("images", "clean", "journal", "candidates", "figures")
COMMON_FILES = ("config.yaml", "results.csv", "summary.json")
CHECKSUMS_FILENAME = ".checksums.json"
COMMAND_FILES = {"optimize": ("best.yaml", "trials.csv"), "sweep": ("sweep.csv",)}
FIGURE_STEMS = {"optimize": "search", "sweep": "magnitude|models|decay|example-.+-.+"}
RESERVED_NAMES = {
    *(*SUBDIRECTORIES, *COMMON_FILES, CHECKSUMS_FILENAME, "run.json", "tables", "report.html"),
    *(name for names in COMMAND_FILES.values() for name in names),
}


def _list_matches(directory: Path, pattern: str) -> list[Path]:
    """List the entries of `directory` whose names match `pattern`. A symbolic link is not followed."""
    if directory.is_symlink() or not directory.is_dir():
        return []
    return sorted(path for path in directory.iterdir() if re.fullmatch(pattern, path.name))


def _list_candidate_directories(root: Path) -> list[Path]:
    return _list_matches(root / "candidates", "[0-9a-f]{12}")


def _list_images(directories: Iterable[Path], ids: set[str]) -> list[Path]:
    return [path for directory in directories for path in _list_matches(directory, r"(?s).*\.png") if path.stem in ids]


def list_candidate_images(root: Path, manifest: Manifest) -> list[Path]:
    """List the run's images under `candidates/`."""
    return _list_images(
        _list_candidate_directories(root), {*manifest.tuning_ids, *(image.id for image in manifest.images)}
    )


def list_figures(root: Path, command: str) -> list[Path]:
    """List the PNG and PDF files that `command` writes to `figures/`."""
    stems = FIGURE_STEMS.get(command)
    return _list_matches(root / "figures", rf"({stems})\.(png|pdf)") if stems else []


def list_derived_files(root: Path, command: str) -> list[Path]:
    """List the existing paths that `command` writes again whenever it is repeated."""
    names = {*COMMON_FILES, *COMMAND_FILES.get(command, ())}
    return [*(path for path in root.iterdir() if path.name in names), *list_figures(root, command)]


def list_outputs(root: Path, manifest: Manifest) -> list[Path]:
    """List the existing paths that the run of `manifest` writes after its validation."""
    image_directories = [] if manifest.command == "sweep" else [root / "images", root / "clean"]
    return [
        *list_derived_files(root, manifest.command),
        *root.glob(CHECKSUMS_FILENAME),
        *_list_images(image_directories, {image.id for image in manifest.images}),
        *list_candidate_images(root, manifest),
    ]


def list_journal_files(root: Path) -> list[Path]:
    """List the files of the journal."""
    return _list_matches(root / "journal", r"[0-9a-f]{32}\.jsonl")


def list_temporary_files(root: Path) -> list[Path]:
    """List the temporary files that a killed run left in the directories that it writes to."""
    directories = [root.resolve(), *(root / name for name in SUBDIRECTORIES), *_list_candidate_directories(root)]
    pattern = rf"\.[0-9a-f]{{32}}{re.escape(TEMPORARY_SUFFIX)}"
    return [path for directory in directories for path in _list_matches(directory, pattern) if path.is_file()]


def delete_files(root: Path, paths: Iterable[Path]) -> None:
    """Delete `paths`, and then the run's subdirectories that are empty."""
    for path in paths:
        path.unlink(missing_ok=True)
    for directory in [*_list_candidate_directories(root), *(root / name for name in SUBDIRECTORIES)]:
        with suppress(OSError):
            directory.rmdir()


def _move_file(path: Path, source_root: Path, target_root: Path) -> None:
    target = target_root / path.relative_to(source_root)
    target.parent.mkdir(parents=True, exist_ok=True)
    path.replace(target)


class Backup:
    """The files of an overwritten run, which are kept until its successor has passed validation.

    The manifest is moved in last and out first. While it is in the backup, the run files outside are the successor's.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self.path = root / ".dpo-lightning-backup"
        self._discarded_path = root / ".dpo-lightning-discarded"

    @property
    def is_complete(self) -> bool:
        """Whether all files of the overwritten run are in the backup."""
        return (self.path / "run.json").is_file()

    def create(self, paths: Iterable[Path]) -> None:
        """Move `paths` and the manifest into the backup."""
        for path in (*paths, self._root / "run.json"):
            _move_file(path, self._root, self.path)
        delete_files(self._root, [])

    def restore(self) -> None:
        """Move the files back, if there are any."""
        paths = [path for path in self.path.rglob("*") if path.is_file()]
        for path in sorted(paths, key=lambda path: path.name != "run.json"):
            _move_file(path, self.path, self._root)
        self.discard()

    def discard(self) -> bool:
        """Delete the backup, and return whether there was one. An interrupted deletion is never restored."""
        shutil.rmtree(self._discarded_path, ignore_errors=True)
        if exists := self.path.exists():
            shutil.rmtree(self.path.replace(self._discarded_path))
        return exists
