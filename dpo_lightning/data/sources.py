"""Discovery of the image files and labels of a data source."""

import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from dpo_lightning.data.class_map import ClassMap, normalize_text
from dpo_lightning.data.label_file import read_labels
from dpo_lightning.data.nips17 import fetch_nips17
from dpo_lightning.exceptions import InputError, format_bullet_list, format_count
from dpo_lightning.images.image_io import IMAGE_SUFFIXES

MANIFEST_FILENAME = "run.json"
"""File name of a run directory's manifest."""
SAMPLE_FILENAMES = ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png", "camera.png", "brick.png")
SAMPLE_DIRECTORY = Path(__file__).parent / "samples"
"""Contains the sample photos and their credits."""
METADATA_SUFFIXES = (".csv", ".tsv", ".txt", ".md", ".json", ".yaml", ".db", ".ini")
"""Files that are expected among images, and are skipped without a note."""
LABEL_FILENAME = re.compile(
    r"(?i)(?!\.).*(label|annotation|truth).*\.([ct]sv|txt|jsonl?|xlsx|parquet|npy)|(val|test|train)\.txt|metadata\.jsonl"
)
"""Matches the name of a file that probably holds the labels of the images beside it."""


class ImageEntry(NamedTuple):
    """An image file. `name` is its POSIX path relative to the image directory."""

    name: str
    path: Path
    label: int | None = None
    target: int | None = None


@dataclass
class ImageListing:
    """The images of a source, and notes about skipped files."""

    entries: list[ImageEntry]
    notes: list[str] = field(default_factory=list)


def is_run_directory(directory: Path) -> bool:
    """Return whether this package wrote a run to `directory`. Other tools also write files named `run.json`."""
    try:
        manifest = json.loads((directory / MANIFEST_FILENAME).read_bytes())
    except OSError:
        return False
    except ValueError:  # A run with a damaged manifest is recognized by its journal.
        return (directory / "journal").is_dir()
    return isinstance(manifest, dict) and {"format", "command", "identity"} <= manifest.keys()


def _normalize_filename(name: str) -> str:
    """Apply NFC normalization, and escape bytes that are not valid UTF-8."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())


def _raise_walk_error(error: OSError) -> None:
    raise InputError(
        f"The directory {error.filename} cannot be read ({error.strerror}). Fix its permissions or move it."
    ) from error


def list_images(root: Path) -> ImageListing:
    """List the images below `root`, sorted by name. Hidden files and nested run directories are skipped.

    Raises:
        InputError: If a directory cannot be read.
    """
    entries, skipped_names, visited_paths = [], [], set()
    for directory, subdirectories, filenames in os.walk(root, onerror=_raise_walk_error, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited_paths or (Path(directory) != root and is_run_directory(Path(directory))):
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        for path in (Path(directory, name) for name in filenames if not name.startswith(".")):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                entries.append(ImageEntry(_normalize_filename(path.relative_to(root).as_posix()), path))
            elif path.suffix.lower() not in METADATA_SUFFIXES:
                skipped_names.append(_normalize_filename(path.name))
    listing = ImageListing(sorted(entries))
    if skipped_names:
        count = format_count(len(skipped_names), "non-image file")
        listing.notes.append(f"Skipped {count} in {root}, such as {min(skipped_names)}.")
    return listing


def _find_label_file(directory: Path) -> Path | None:
    paths = sorted(
        path
        for path in directory.iterdir()
        if path.suffix.lower() in (".csv", ".tsv") and not path.name.startswith(".")
    )
    paths = [path for path in paths if path.stem.lower() in ("labels", "images")] or paths
    if len(paths) > 1:
        names = ", ".join(path.name for path in paths)
        raise InputError(f"{directory} has several label files: {names}. Pass one of them as --data.source.")
    return paths[0] if paths else None


def _find_image_directory(directory: Path) -> Path:
    """Return the subdirectory `images`, in any letter case, or else `directory` itself."""
    subdirectories = (path for path in sorted(directory.iterdir()) if path.name.lower() == "images" and path.is_dir())
    return next((path for path in subdirectories if not is_run_directory(path)), directory)


def _list_label_file(label_path: Path, class_map: ClassMap, labelled: bool) -> ImageListing:
    rows = read_labels(label_path, class_map, labelled)
    root = _find_image_directory(label_path.parent)
    available_entries = list_images(root).entries
    # A row may omit the suffix, and may differ in letter case if it was written on a case-insensitive file system.
    exact_matches, normalized_matches = defaultdict(list), defaultdict(list)
    for entry in available_entries:
        stem = entry.name.rpartition(".")[0]
        for key in {entry.name, stem, f"{root.name}/{entry.name}", _normalize_filename(os.path.abspath(entry.path))}:
            exact_matches[key].append(entry)
        for key in {entry.name, stem, entry.name.rpartition("/")[2]}:
            normalized_matches[normalize_text(key)].append(entry)
    entries = []
    for row in rows:
        name = _normalize_filename(row.filename.replace("\\", "/")).removeprefix("./")
        sibling_path = label_path.parent / name
        matches = (
            exact_matches.get(name)
            or exact_matches.get(os.path.abspath(sibling_path))
            or normalized_matches.get(normalize_text(name))
            or [ImageEntry(name, sibling_path if os.path.isfile(sibling_path) else root / name)]
        )
        if len(matches) > 1:
            names = " or ".join(match.name for match in matches)
            raise InputError(f"{label_path} lists {name}, which could be {names}. Write the full file name.")
        entries.append(matches[0]._replace(label=row.label, target=row.target))
    if duplicates := [path for path, count in Counter(entry.path for entry in entries).items() if count > 1]:
        raise InputError(
            f"{label_path} lists these images more than once. Keep one row for each.{format_bullet_list(duplicates)}"
        )
    listing = ImageListing(entries)
    if unlisted_paths := {entry.path for entry in available_entries} - {entry.path for entry in entries}:
        count = format_count(len(unlisted_paths), "image")
        listing.notes.append(f"Skipped {count} in {root} without a row in {label_path.name}.")
    return listing


def _label_by_directory(root: Path, listing: ImageListing, class_map: ClassMap) -> ImageListing:
    entries_by_class = defaultdict(list)
    for entry in listing.entries:
        class_name, separator, _ = entry.name.partition("/")
        if not separator:
            raise InputError(
                f"{root} has class directories, but {entry.name} is in none. Move it, or pass --data.labels=ignore."
            )
        try:
            entries_by_class[class_name].append(entry._replace(label=class_map.get_index(class_name)))
        except InputError as error:
            raise InputError(
                f"The directory {root / class_name} names no class: {error}. Set --data.classes to the class names "
                "in the models' order, or pass --data.labels=ignore if the directories are not classes."
            ) from error
    # Interleaving keeps the classes balanced under `limit`.
    return ImageListing([entry for entry in chain(*zip_longest(*entries_by_class.values())) if entry], listing.notes)


def _reject_unread_labels(paths: set[Path], class_map: ClassMap) -> None:
    for path in sorted(paths):
        if LABEL_FILENAME.fullmatch(path.name) and not class_map.is_class_list(path):
            raise InputError(
                f"{path} seems to hold labels. Pass it as --data.source, as text with the columns filename and "
                "label, or pass --data.labels=ignore."
            )


def validate_output_directory(source: str | Path, output: str | Path) -> None:
    """Raise `InputError` if a run in `output` would change what `source` lists, or replace its images."""
    path, output_path = (Path(item).expanduser().resolve() for item in (source, output))
    if source in ("sample", "nips17") or not os.path.exists(path):
        return
    root = path if path.is_dir() else path.parent
    is_run, is_image = is_run_directory(output_path), path.suffix.lower() in IMAGE_SUFFIXES and path.is_file()
    if is_run and root.parent == output_path and root.name in ("images", "clean"):
        raise InputError(f"The data source {source} belongs to the run in {output}. Choose another --output.")
    if is_image or not output_path.is_dir() or not output_path.is_relative_to(root):
        return
    # A run directory hides the images in it from later listings.
    image_root = _find_image_directory(root) if path.is_file() else root
    holds_images = output_path.is_relative_to(image_root) and not is_run and list_images(output_path).entries
    if output_path == root or holds_images:
        raise InputError(
            f"A run in {output} would overwrite its images or mix them with adversarial ones, since it holds data of "
            f"--data.source={source}. Choose another --output, such as {Path(output) / 'run'}."
        )


def list_source(source: str, class_map: ClassMap, labelled: bool = True) -> ImageListing:
    """List the images of a data source, without decoding them.

    Args:
        source: `sample`, `nips17`, or the path of a label file, a directory or an image.
        class_map: Resolves labels and the names of class directories.
        labelled: If False, do not read labels, and list all images of a directory.

    Raises:
        InputError: If the source is missing, empty or a run directory, or its labels are invalid or ambiguous.
    """
    if source == "sample":
        return ImageListing([ImageEntry(name, SAMPLE_DIRECTORY / name) for name in SAMPLE_FILENAMES])
    path = fetch_nips17() if source == "nips17" else Path(source).expanduser()
    if not source or not os.path.exists(path):
        raise InputError(f"The data source {source} does not exist. Pass sample, nips17, a directory or a label file.")
    if path.is_file():
        if path.suffix.lower() in IMAGE_SUFFIXES:
            return ImageListing([ImageEntry(_normalize_filename(path.name), path)])
        return _list_label_file(path, class_map, labelled)
    if is_run_directory(path):
        raise InputError(f"{path} is a run directory. Its clean images are in {path / 'clean'}.")
    if labelled and (label_path := _find_label_file(path)):
        return _list_label_file(label_path, class_map, labelled)
    directory, listing = path, list_images(path)
    if not listing.entries:
        raise InputError(f"{path} contains no images. Pass a directory of JPEG, PNG or WebP files.")
    if all(entry.name.lower().startswith("images/") for entry in listing.entries):
        path = _find_image_directory(path)
        listing = list_images(path)
    if labelled and any("/" in entry.name for entry in listing.entries):
        return _label_by_directory(path, listing, class_map)
    _reject_unread_labels({*directory.iterdir(), *path.iterdir()} if labelled else set(), class_map)
    return listing
