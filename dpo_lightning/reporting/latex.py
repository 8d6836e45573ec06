"""LaTeX tables, in ASCII, so that any engine compiles them with its default fonts."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import batched

from dpo_lightning.reporting.tables import Table

GREEK_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
ESCAPES = {
    **{letter: f"$\\{name}$" for letter, name in zip(GREEK_LETTERS, GREEK_NAMES.split(), strict=True)},
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "∞": r"$_\infty$", "×": r"$\times$",
    "±": r"$\pm$", "†": r"$^\dagger$", "‡": r"$^\ddagger$", "°": r"$^\circ$", "²": "$^2$", "³": "$^3$", "⁴": "$^4$",
    "→": r"$\rightarrow$", "–": "--", "—": "---", "−": "$-$", "ß": r"\ss{}", "ø": r"\o{}", '"': "''", "]": "{]}",
}  # fmt: skip
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
PREAMBLE = r"""% Compile this file as it is, or \input it in a document that loads booktabs and graphicx.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\dpoendtables{}
\else
  \documentclass{article}\usepackage{booktabs,graphicx}\usepackage[landscape,margin=15mm]{geometry}
  \def\dpoendtables{\end{document}}\begin{document}
\fi
"""
MAX_ROWS = 36
"""A float cannot break across pages, so a longer table is divided."""


def _escape_character(character: str) -> str:
    if character in ESCAPES:
        return ESCAPES[character]
    if character.isascii() and character.isprintable():
        return character
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{base}}}"
    return f"U+{ord(character):04X}"


def escape_latex(text: str) -> str:
    """Escape text. A sign before a number becomes a mathematical one, and an unsupported character its code point."""
    escaped = "".join(map(_escape_character, unicodedata.normalize("NFC", " ".join(text.split()))))
    return re.sub(r"(?<![^ (])([-+])(?=\d)", r"$\1$", escaped)


def format_tabular(table: Table) -> str:
    """Format a bare `tabular`, which requires the `booktabs` package."""
    header, *rows = (" & ".join(map(escape_latex, cells)) + " \\\\\n" for cells in [table.header, *table.rows])
    alignment = ("l" * table.key_count).ljust(len(table.header), "r")
    body = f"\\toprule\n{header}\\midrule\n{''.join(rows)}\\bottomrule\n"
    return f"\\begin{{tabular}}{{{alignment}}}\n{body}\\end{{tabular}}"


def format_latex(tables: Iterable[Table]) -> str:
    """Format a file of `table` floats that compiles on its own, and that a document can also `\\input`."""
    floats = [
        "\\begin{table}[htbp]\n\\centering\\small\n"
        f"\\caption{{{escape_latex(table.title)}}}\n\\smallskip\n"
        "\\resizebox{\\ifdim\\width>\\linewidth\\linewidth\\else\\width\\fi}{!}{%\n"
        f"{format_tabular(table._replace(rows=list(rows)))}}}\n"
        + "".join(f"\\par\\smallskip{{\\footnotesize {escape_latex(note)}\\par}}\n" for note in table.notes)
        + "\\end{table}\n"
        for table in tables
        for rows in batched(table.rows, MAX_ROWS)
    ]
    return f"{PREAMBLE}{''.join(floats)}\\dpoendtables\n"
