"""Copies of the package at a revision, and benchmark runs in them. The repository is only read."""

import io
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import fsdecode
from pathlib import Path

from . import ComparisonError
from .results import Row, parse_json

WORKING_TREE = "."


@dataclass(frozen=True)
class Revision:
    label: str
    folder: Path

    def bench(self, flags: Sequence[str]) -> list[Row]:
        """One run, in a new process. It stays in the user's directory, so relative paths still work."""
        launcher = Path(__file__).with_name("own_code.py")
        command = [sys.executable, "-P", str(launcher), str(self.folder), "bench", *flags, "-o", "jsonl"]
        run = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        if run.returncode:
            raise ComparisonError(f"bench failed at {self.label}, with exit code {run.returncode}")
        rows = parse_json(run.stdout.decode(errors="replace"), f"the output of bench at {self.label}")
        return [row | {"build_commit": self.label} for row in rows]


def copy_revision(name: str, folder: Path) -> Revision:
    """Of the repository around the current directory. The working tree is copied too, so work can go on."""
    root = Path(fsdecode(_git(Path.cwd(), "rev-parse", "--show-toplevel").removesuffix(b"\n")))
    if name == WORKING_TREE:
        listed = _git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "puna")
        for file in map(fsdecode, listed.split(b"\0")):
            if (root / file).is_file():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(root / file, folder / file)
        label = "uncommitted"
        with suppress(ComparisonError):
            label = _commit(root, "HEAD") + ("-dirty" if _git(root, "status", "-s", "-uall", "puna") else "")
    else:
        label = _commit(root, name)
        zipfile.ZipFile(io.BytesIO(_git(root, "archive", "--format=zip", label, "puna"))).extractall(folder)
    if not (folder / "puna" / "__main__.py").exists():
        raise ComparisonError(f"{name} has no puna/__main__.py to run")
    return Revision(label, folder)


def _commit(root: Path, name: str) -> str:
    try:
        found = _git(root, "rev-parse", "--verify", "--short=9", "--end-of-options", f"{name}^{{commit}}")
    except ComparisonError:
        raise ComparisonError(f"{name} is neither a revision of {root} nor a file of results") from None
    return found.decode().strip()


def _git(directory: Path, *arguments: str) -> bytes:
    run = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=directory, capture_output=True)
    if run.returncode:
        raise ComparisonError(f"git: {' '.join(fsdecode(run.stderr).split())}")
    return run.stdout
