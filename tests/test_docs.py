"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import exhaustive

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW = ("ci.md", "collectives.md", "command-line.md", "cutlass-profiler.md", "extending.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links(page):
    for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("page", [exhaustive(p) if p.name in SLOW else p for p in PAGES], ids=lambda page: page.name)
def test_a_pages_examples(page, python, tmp_path):
    text = page.read_text()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            python("-c", code)
        for line in code.splitlines():
            if language == "sh" and line.startswith("opforge "):
                python("-m", *shlex.split(line, comments=True))
