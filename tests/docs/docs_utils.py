"""Readers of the manual's pages."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def read_page(page):
    return page.read_text(encoding="utf-8")


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


def find_commands(page):
    """Return the arguments of each `dpo-lightning` command in the Bash blocks of `page`."""
    lines = "".join(find_code_blocks(page, "bash")).replace("\\\n", " ").splitlines()
    matches = (re.search(r"(?:^|&& |bin/|srun )dpo-lightning (\w.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in matches if match]
