"""From what a user names (a GGUF, a Hugging Face folder or a repository) to a model source."""

import hashlib
import os
import shutil
from pathlib import Path

from puna.errors import PunaError
from puna.models.gguf_file import read_gguf
from puna.models.source import ModelSource
from puna.storage import cache_directory

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CONVERSION_VERSION = 2  # raise it when the same checkpoint would give another GGUF


def open_model(
    path: Path | None, repo: str | None, *, offline: bool = False, progress: bool = True
) -> ModelSource:
    """With neither a path nor a repository, the starter. A checkpoint is converted once, to a cached GGUF."""
    path, name, tag = _find(path, repo, offline, progress)
    if not path.is_dir():
        return read_gguf(path)

    from puna.models.checkpoints.scaled import is_scaled

    if not tag and is_scaled(path):  # GGUF has no type for FP8, INT8 or HQQ
        from puna.models.checkpoints.reader import read_checkpoint

        return read_checkpoint(path, name)
    return read_gguf(_converted(path, name, tag, progress))


def open_original(model: str, *, offline: bool = False, progress: bool = True) -> ModelSource:
    """A path or, if there is no such file, a repository. A checkpoint is read as it is."""
    from puna.models.hub import REPO

    owner = model.partition("/")[0]
    local = os.path.exists(model) or os.path.isdir(owner) or model.lower().endswith(".gguf")
    if local or not REPO.fullmatch(model):
        path, name, _ = _find(Path(model), None, offline, progress)
    else:
        path, name, _ = _find(None, model, offline, progress)
    if not path.is_dir():
        return read_gguf(path)

    from puna.models.checkpoints.reader import read_checkpoint

    return read_checkpoint(path, name)


def open_to_inspect(path: Path | None, repo: str | None, *, offline: bool) -> tuple[ModelSource, str | None]:
    """A checkpoint that cannot be converted comes with its own settings and names, and with the reason."""
    found, name, tag = _find(path, repo, offline, progress=True)
    if not found.is_dir():
        return read_gguf(found), None
    if tag:
        return read_gguf(_converted(found, name, tag, progress=True)), None

    from puna.models.checkpoints.json_file import read_json
    from puna.models.checkpoints.reader import read_checkpoint
    from puna.models.checkpoints.safetensors_file import read_stored

    try:
        return read_checkpoint(found, name), None
    except PunaError as error:
        return ModelSource(found, read_json(found / "config.json"), read_stored(found)), str(error)


def _find(path: Path | None, repo: str | None, offline: bool, progress: bool) -> tuple[Path, str, str | None]:
    """The model's file or folder, its name, and the type asked for."""
    if path is not None:
        if repo is not None:
            raise PunaError("give either a model's path (-m) or a repository (-hf), not both")
        if os.path.isdir(path) and not os.path.exists(path / "config.json"):
            raise PunaError(
                f"{path}: a folder without config.json; name a GGUF file or a checkpoint's folder"
            )
        return path, os.path.basename(os.path.abspath(path)), None

    from puna.models import hub

    if not (match := hub.REPO.fullmatch(STARTER if repo is None else repo)):
        raise PunaError(f"{repo!r} is not a repository; write OWNER/NAME or OWNER/NAME:QUANT")
    name, tag = match.groups()
    return (
        hub.fetch(name, tag, offline=offline, progress=progress),
        name.partition("/")[2],
        tag and tag.upper(),
    )


def _converted(folder: Path, name: str, type_name: str | None, progress: bool) -> Path:
    files = sorted(
        file for file in folder.iterdir() if file.suffix in (".json", ".jinja", ".model", ".safetensors")
    )
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
    versions = cache_directory("models") / _digest(folder.resolve(), type_name)
    path = (
        versions / _digest(_CONVERSION_VERSION, stamps) / f"{name}{f'-{type_name}' if type_name else ''}.gguf"
    )
    if not os.path.exists(path):
        from puna.models.checkpoints.reader import read_checkpoint
        from puna.models.conversion.to_gguf import convert

        source = read_checkpoint(folder, name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PunaError(
                f"{versions}: {error.strerror}; set PUNA_CACHE to a folder for converted models"
            ) from error
        convert(source, path, type_name, progress=progress)
        for outdated in set(versions.iterdir()) - {path.parent}:
            shutil.rmtree(outdated, ignore_errors=True)
    return path


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]
