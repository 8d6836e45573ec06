"""Adversarial images produced by other tools."""

import os
from collections import defaultdict
from pathlib import Path

from torch import Tensor

from dpo_lightning.data.dataset import ImageSet, map_in_threads
from dpo_lightning.data.sources import ImageEntry, list_images
from dpo_lightning.exceptions import InputError, format_bullet_list, format_count
from dpo_lightning.images.image_io import read_image, to_tensor

MAX_LISTED_ERRORS = 20
MAX_COMMON_EPSILON = 32
"""Largest L∞ budget in common use, in levels."""


def _normalize_stem(name: str) -> str:
    return os.path.splitext(name)[0].casefold()


def _match_paths(directory: Path, entries: list[ImageEntry], clean_images: ImageSet) -> list[Path]:
    """Return the file that matches each clean image by relative path, id or base name."""
    entries_by_path, entries_by_name = defaultdict(list), defaultdict(list)
    for entry in entries:
        entries_by_path[_normalize_stem(entry.name)].append(entry)
        entries_by_name[_normalize_stem(entry.path.name)].append(entry)
    paths, errors = [], []
    for image_id, filename in zip(clean_images.ids, clean_images.files, strict=True):
        candidates = (
            entries_by_path[_normalize_stem(filename)]
            or entries_by_path[image_id.casefold()]
            or entries_by_name[_normalize_stem(filename.rpartition("/")[2])]
        )
        matches = [entry for entry in candidates if entry.name == filename] or candidates
        if len(matches) == 1:
            paths.append(matches[0].path)
        else:
            errors.append(f"{filename}: {' or '.join(entry.name for entry in matches) or 'none'}")
    if errors:
        raise InputError(
            f"Each clean image needs exactly one file of the same name in {directory}, but {len(errors)} of "
            f"{len(clean_images)} have none or several. Set --data.limit if only the first images were attacked."
            + format_bullet_list(errors[:MAX_LISTED_ERRORS])
        )
    if len(set(paths)) < len(paths):
        raise InputError(f"An image in {directory} matches several clean images. Use the clean images' subdirectories.")
    return paths


def _validate_perturbations(images: ImageSet, clean_images: ImageSet, paths: list[Path], epsilon: float | None) -> None:
    def measure_distance(index: int) -> int:
        return int((images.get_images([index]).int() - clean_images.get_images([index])).abs().max())

    # No epsilon is larger than 254/255, so that one sets no limit.
    limit = MAX_COMMON_EPSILON if epsilon is None else 255 if epsilon >= 254 else epsilon
    distances = zip(paths, map_in_threads(measure_distance, range(len(images))), strict=True)
    if errors := [f"{path}: L∞ distance {distance}/255" for path, distance in distances if distance > limit]:
        raise InputError(
            f"{len(errors)} of {len(images)} images exceed the {'largest usual' if epsilon is None else 'stated'} "
            f"epsilon of {limit:g}/255. Clean images are cropped to the central square and resized with the bicubic "
            "filter. The usual causes are no crop, a 256-to-224 crop, another filter, no antialiasing and BGR order: "
            "save the pixels that the attack started from as PNG files, and pass those as --data.source. If the "
            "attack's budget is larger, pass it as --epsilon. For an L2 or patch attack, pass --epsilon=254/255."
            + format_bullet_list(errors[:MAX_LISTED_ERRORS])
        )


def match_external_images(directory: Path, clean_images: ImageSet, *, epsilon: float | None = None) -> ImageSet:
    """Load the third-party adversarial image for each clean image, matched by name.

    The images are never resized, because resampling would weaken the perturbation.

    Args:
        directory: Contains the adversarial images.
        clean_images: The images that were attacked.
        epsilon: The attack's L∞ budget in levels (16 for 16/255), if known. Unset means at most 32.

    Returns:
        The adversarial images, with the ids and order of `clean_images`.

    Raises:
        InputError: If an image is missing, ambiguous or of another size, or exceeds `epsilon`.
    """
    entries = list_images(directory).entries
    paths = _match_paths(directory, entries, clean_images)
    size, (height, width) = clean_images.size, clean_images.shape

    def read_pixels(index: int) -> Tensor:
        image = read_image(paths[index], bit_depth=16)
        if image.size != (width, height):
            raise InputError(
                f"{paths[index]}: it is {image.width}×{image.height}, and the clean image {width}×{height}; "
                "set --data.size to the size that was attacked"
            )
        return to_tensor(image)

    images = ImageSet(clean_images.ids, clean_images.files, None, None, size, read_pixels).validate_images()
    _validate_perturbations(images, clean_images, paths, epsilon)
    if unmatched_count := len(entries) - len(paths):
        images.notes.append(f"Skipped {format_count(unmatched_count, 'image')} in {directory} without a clean image.")
    return images
