"""Chooses a model's files in a Hugging Face repository, and fetches them into the ordinary hub cache."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from huggingface_hub import constants

from puna.errors import PunaError
from puna.models.checkpoints.safetensors_file import INDEX, WEIGHTS, weight_names
from puna.models.gguf_file import shard_names
from puna.storage import cache_directory, replacing

REPO = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
"""OWNER/NAME[:QUANT]"""

_SETTINGS = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
)
_SENTENCEPIECE = ("tokenizer.model", "added_tokens.json")
_COMPANIONS = re.compile(r"mmproj|imatrix|(?<![a-z])(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)


def fetch(repo: str, tag: str | None, *, offline: bool, progress: bool) -> Path:
    """The chosen GGUF, or the folder of a checkpoint. A request met once needs no network again."""
    # Which files a request means depends on all that the repository offers, so the answer is kept.
    note = cache_directory("hub") / repo / f"tag={(tag or '').upper()}.json"
    with suppress(OSError, ValueError):
        names = json.loads(note.read_bytes())
        for snapshot in _snapshots(repo):
            if all((snapshot / name).is_file() for name in names):
                return _model_in(snapshot, names)

    if offline or constants.HF_HUB_OFFLINE:
        problem = "not in the cache, and downloads are turned off"
    else:
        from huggingface_hub import list_repo_files

        try:
            offered = list_repo_files(repo)
        except Exception as error:  # connection errors have no base in common across the library's versions
            problem = _explain(error)
        else:
            names = choose_files(repo, tag, offered)
            snapshot = _download(repo, names, progress)
            if INDEX in names:
                shards = sorted(weight_names(snapshot))
                _download(repo, shards, progress, snapshot.name)
                names += shards
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                with replacing(note) as temporary:
                    temporary.write_text(json.dumps(names))
            return _model_in(snapshot, names)

    for snapshot in _snapshots(repo):  # another program may have fetched the model
        cached = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        with suppress(PunaError):
            return _model_in(snapshot, choose_files(repo, tag, cached))
    raise PunaError(f"{repo}{f':{tag}' if tag else ''}: {problem}")


def choose_files(repo: str, tag: str | None, offered: Sequence[str]) -> list[str]:
    """All the shards of one GGUF or else a checkpoint's files, less those that its index names."""
    firsts = sorted(
        {name for name in offered if name.lower().endswith(".gguf") and shard_names(name)[:1] == [name]}
    )
    ggufs = [name for name in firsts if not _COMPANIONS.search(name.rpartition("/")[2])]
    if tag:
        matches = _tagged(ggufs, tag)
        if len(matches) > 1:
            raise PunaError(f"{repo}: {tag} could mean any of {', '.join(matches)}; give more of the name")
    else:
        matches = _tagged(ggufs, "Q4_K_M") or _tagged(ggufs, "Q8_0") or ggufs
    if matches:
        return shard_names(matches[0])

    weights = WEIGHTS if WEIGHTS in offered else INDEX
    if {"config.json", weights} <= set(offered):
        from puna.models.conversion.mixes import FILE_TYPES

        if not tag or tag.upper() in FILE_TYPES:
            wanted = _SETTINGS + (() if "tokenizer.json" in offered else _SENTENCEPIECE)
            return [name for name in (*wanted, weights) if name in offered]
        ggufs += [f"its safetensors converted to {', '.join(FILE_TYPES)}"]
    if ggufs:
        raise PunaError(f"{repo} has no {tag}; the choices are {', '.join(ggufs)}")
    if pickles := [name for name in offered if re.fullmatch(r"qmodel\.pt|pytorch_model.*\.bin", name)]:
        raise PunaError(f"{repo} has its weights only in {pickles[0]}, a pickle, which could run any code")
    raise PunaError(f"{repo} holds neither a GGUF nor a safetensors model")


def _tagged(names: list[str], tag: str) -> list[str]:
    """The names that hold the tag as whole words, or just the one that is the model's name plus the tag."""
    stems = {name: re.sub(r"(-\d{5}-of-\d{5})?\.GGUF$", "", name.upper(), flags=re.I) for name in names}
    stems = {name: stem.rpartition("/")[2] for name, stem in stems.items()}
    tag = tag.upper().removesuffix(".GGUF")
    shared = re.sub(r"[^-.]*$", "", os.path.commonprefix(list(stems.values())))  # noqa: RUF071
    exact = [name for name, stem in stems.items() if stem in (tag, shared + tag)]
    return exact or [n for n, stem in stems.items() if re.search(rf"(^|[-._]){re.escape(tag)}($|[-.])", stem)]


def _download(repo: str, names: list[str], progress: bool, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with nullcontext() if progress else disable_progress_bars():
        for name in names:
            try:
                path = Path(hf_hub_download(repo, name, revision=revision))
            except Exception as error:
                raise PunaError(f"{repo}: {name}: {_explain(error)}") from error
            snapshot = path.parents[name.count("/")]
            revision = snapshot.name
            if name == "config.json":  # before gigabytes are fetched in vain
                from puna.models.checkpoints.reader import read_config

                read_config(snapshot)
    return snapshot


def _snapshots(repo: str) -> list[Path]:
    """Newest first."""
    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    return sorted(folder.glob("*"), key=lambda snapshot: -snapshot.stat().st_mtime)


def _model_in(snapshot: Path, names: list[str]) -> Path:
    return snapshot if "config.json" in names else snapshot / names[0]


def _explain(error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return "the repository is gated; accept its terms on the hub, and set HF_TOKEN"
    if isinstance(error, RepositoryNotFoundError):
        return "no such repository; if it is private, set HF_TOKEN"
    return f"the download failed: {' '.join(str(error).split()) or type(error).__name__}"
