"""The manual's links lead somewhere, and its commands have flags that exist."""

import re
import shlex
from pathlib import Path

import pytest

from puna.cli import assemble
from puna.commands.arguments import checked_arguments

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_examples_name_commands_and_flags_that_exist():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    blocks = "".join(re.findall(r"```(?:sh|console)\n(.*?)```", text, re.DOTALL))
    examples = re.findall(r"\bpuna ((?:[^'\n]|'[^']*')*)", re.sub(r" #.*|  Runs in.*", "", blocks))
    group = assemble()
    assert len(examples) > 20
    for example in examples:
        words = shlex.split(example)
        assert checked_arguments(group, words)[0] in group.commands
