"""Conversion of label text to class indices."""

import csv
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from decimal import Decimal
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from dpo_lightning.exceptions import InputError

AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
"""A number such as `1.000`, whose separator is either a decimal mark or a thousands separator."""


def _read_timm_table(filename: str) -> list[str]:
    """Read one of timm's ImageNet tables without importing timm, which takes seconds."""
    package = find_spec("timm")
    assert package is not None
    assert package.origin is not None
    return (Path(package.origin).parent / "data" / "_info" / filename).read_text(encoding="utf-8").splitlines()


@cache
def _get_wordnet_indices() -> dict[str, int]:
    return {wordnet_id: index for index, wordnet_id in enumerate(_read_timm_table("imagenet_synsets.txt"))}


def get_imagenet_names() -> list[str]:
    """Return the short name of each of the 1000 ImageNet classes, in index order."""
    lemmas = dict(line.split("\t") for line in _read_timm_table("imagenet_synset_to_lemma.txt"))
    return [lemmas[wordnet_id].split(",")[0] for wordnet_id in _get_wordnet_indices()]


def read_text(path: Path) -> str:
    """Read a UTF-8 file that may start with a byte-order mark.

    Raises:
        InputError: If the file is binary, or has another encoding.
    """
    with path.open("rb") as file:
        if path.suffix.lower() not in ("", ".csv", ".tsv", ".txt") and b"\0" in file.read(4096):
            raise InputError(
                f"{path} is a binary file, not a label file or an image. Extract an archive and pass its directory, "
                "save a spreadsheet as 'CSV UTF-8', or load arrays in Python and pass them to ImageData."
            )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8').") from error


def normalize_text(text: str) -> str:
    """Apply NFC normalization and case folding, and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _parse_integer(text: str) -> int | None:
    """Parse normalized text such as `12`, `012`, `12.0`, `12,00` or `1.2e+01`. Return None for a non-integer."""
    if not re.fullmatch(r"[+-]?\d{1,9}([.,]\d*)?(e[+-]\d\d)?", text) or AMBIGUOUS_NUMBER.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else None


def _read_class_list(path: Path) -> list[str]:
    if not path.is_file():
        raise InputError(
            f"The class list {path} does not exist. Pass a file with one name per line, or a list: [cat,dog]."
        )
    lines = read_text(path).splitlines()
    if path.suffix.lower() == ".csv":  # A spreadsheet quotes cells, and appends delimiters for empty ones.
        lines = [",".join(filter(None, row)) for row in csv.reader(line.rstrip(";") for line in lines)]
    if not any(map(str.strip, lines)):
        raise InputError(f"The class list {path} is empty. Write one class name per line.")
    return lines


class ClassMap:
    """Resolves a label to a class index. A label is a class name, an integer or an ImageNet WordNet id.

    Args:
        names: Class names in the order of the models' outputs, or a file with one name per line.

    Attributes:
        names: The class names as typed, without surrounding whitespace.
        count: Number of model outputs that the names or labels imply, or None if unknown.

    Raises:
        InputError: If the file is missing or empty, or a name is repeated or is neither text nor an integer.
    """

    def __init__(self, names: str | Path | Sequence[str | int] | None = None) -> None:
        if isinstance(names, str | Path):
            names = _read_class_list(Path(names).expanduser())
        for name in names or []:
            if name is None or isinstance(name, bool | float):
                raise InputError(f"Class names must be strings, but one was parsed as {name!r}. Put it in quotes.")
        self.names = [str(name).strip() for name in names or [] if str(name).strip()]
        self.count = len(self.names) or None
        keys = [normalize_text(name) for name in self.names]
        if duplicates := [key for key, count in Counter(keys).items() if count > 1]:
            raise InputError(
                f"The class list has {', '.join(duplicates)} twice. List each class once, in the models' order."
            )
        self._indices_by_name = {key: index for index, key in enumerate(keys)}
        self._indices_by_number: dict[int, list[int]] = defaultdict(list)
        for index, key in enumerate(keys):
            if (number := _parse_integer(key)) is not None:
                self._indices_by_number[number].append(index)

    def is_class_list(self, path: Path) -> bool:
        """Return whether a file holds these class names and nothing else."""
        return path.read_text("utf-8-sig", errors="replace").split() == " ".join(self.names).split()

    def get_index(self, label: str, index_base: int = 0) -> int:
        """Return the class index of `label`.

        A class name takes precedence. If any class name is numeric, a number is always a name and never an index.
        It then also matches the single name of equal value, since spreadsheets rewrite `007` as `7`.

        Args:
            label: Text of a table cell or a directory name.
            index_base: The integer label of class 0.

        Raises:
            InputError: If the label is unknown or ambiguous. The message is a clause, to follow the label's location.
        """
        key = normalize_text(label)
        if key in self._indices_by_name:
            return self._indices_by_name[key]
        number = _parse_integer(key)
        if number is not None and not self._indices_by_number:
            return number - index_base
        if number is not None and (indices := self._indices_by_number.get(number)):
            if len(indices) > 1:
                raise InputError(f"{label!r} could be the class {' or '.join(self.names[index] for index in indices)}")
            return indices[0]
        if not key:
            raise InputError("the label is empty")
        if AMBIGUOUS_NUMBER.fullmatch(key):
            raise InputError(f"{label!r} may be a decimal or thousands; write digits only")
        if self.names:
            raise InputError(f"{label!r} is not in the class list, which starts with {self.names[:2]}")
        wordnet_indices = _get_wordnet_indices()
        if key not in wordnet_indices:
            raise InputError(f"{label!r} is not an integer or an ImageNet WordNet id")
        self.count = len(wordnet_indices)
        return wordnet_indices[key]
