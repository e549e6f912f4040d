import json
import shutil
from types import SimpleNamespace

import huggingface_hub.constants
import pytest

from puna.errors import PunaError
from puna.models.locate import STARTER, open_model, open_original
from tests.models.files import checkpoint_tensors, random_values, write_checkpoint, write_gguf


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Serves the folders under `root` as repositories, into a cache with the hub's layout."""
    hub = SimpleNamespace(root=tmp_path / "remote", calls=[], reachable=True)

    def list_repo_files(repo):
        hub.calls.append(repo)
        if not hub.reachable:
            raise ConnectionError("no route\nto host")
        return [path.name for path in (hub.root / repo).iterdir()]

    def hf_hub_download(repo, name, revision):
        hub.calls.append(name)
        snapshot = (
            tmp_path / "hub" / f"models--{repo.replace('/', '--')}" / "snapshots" / (revision or "c0ffee")
        )
        snapshot.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy2(hub.root / repo / name, snapshot))

    monkeypatch.setenv("PUNA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    (hub.root / "o/m").mkdir(parents=True)
    write_gguf(hub.root / "o/m/m-Q2_K.gguf")
    write_gguf(
        hub.root / "o/m/m-Q8_0.gguf", (), {"a": random_values(2), "b": random_values(3)}, split_max_tensors=1
    )
    return hub


def test_a_request_met_once_needs_no_network(hub):
    assert list(open_model(None, "o/m").tensors) == ["a", "b"]
    hub.calls.clear()
    assert list(open_model(None, "o/m").tensors) == ["a", "b"]
    assert hub.calls == []


def test_what_is_cached_does_not_change_what_a_request_means():
    assert open_model(None, "o/m:q2_k").path.name == "m-Q2_K.gguf"
    assert open_model(None, "o/m").path.name == "m-Q8_0-00001-of-00002.gguf"


def test_deleted_download_is_fetched_again():
    open_model(None, "o/m:Q2_K").path.unlink()
    assert open_model(None, "o/m:Q2_K").path.exists()


@pytest.mark.parametrize("how", ["flag", "variable", "unreachable"])
def test_offline_uses_what_another_program_cached(hub, monkeypatch, how):
    huggingface_hub.hf_hub_download("o/m", "m-Q2_K.gguf", None)
    hub.calls.clear()
    hub.reachable = False
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", how == "variable")
    assert open_model(None, "o/m:Q2_K", offline=how == "flag").path.name == "m-Q2_K.gguf"
    with pytest.raises(PunaError, match="no route to host" if how == "unreachable" else "not in the cache"):
        open_model(None, "o/m:Q8_0", offline=how == "flag")
    assert bool(hub.calls) == (how == "unreachable")


@pytest.mark.parametrize(("repo", "format"), [(None, "BF16"), (f"{STARTER}:q4_0", "Q4_0")])
def test_checkpoint_is_converted_once(hub, repo, format):
    write_checkpoint(hub.root / STARTER, dtype="BF16")
    source = open_model(None, repo, progress=False)
    formats = [source.tensors[f"blk.0.{name}.weight"].format.name for name in ("attn_q", "attn_norm")]
    assert (formats, source.text("general.name")) == ([format, "F32"], "SmolLM2-135M-Instruct")
    written = source.path.stat()
    assert open_model(None, repo).path.stat().st_ino == written.st_ino


def test_shards_are_those_that_the_index_names(hub):
    folder = write_checkpoint(hub.root / "o/sharded")
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    (folder / "model.safetensors").rename(folder / "layers-0.safetensors")
    index = {"weight_map": dict.fromkeys(checkpoint_tensors(), "layers-0.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert len(open_model(None, "o/sharded", progress=False).tensors) == len(index["weight_map"])
    assert "consolidated.safetensors" not in hub.calls


def test_weights_that_cannot_be_converted_are_not_downloaded(hub):
    write_checkpoint(hub.root / "o/bert", model_type="bert")
    with pytest.raises(PunaError, match="model_type 'bert'"):
        open_model(None, "o/bert")
    assert hub.calls == ["o/bert", "config.json"]


def test_changed_folder_replaces_its_conversion(tmp_path):
    first = open_model(write_checkpoint(tmp_path / "my modèl"), None)
    second = open_model(write_checkpoint(tmp_path / "my modèl", rope_theta=123), None)
    assert (first.number("llama.rope.freq_base"), second.number("llama.rope.freq_base")) == (10_000, 123)
    assert list((tmp_path / "cache").rglob("*.gguf")) == [second.path]


def test_original_is_a_path_before_it_is_a_repository(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert open_original("o/m:Q2_K").path.name == "m-Q2_K.gguf"
    hub.calls.clear()
    write_checkpoint(tmp_path / "o/m")
    assert open_original("o/m").path.is_dir()
    for typo in ("o/typo", "models/typo.gguf"):
        with pytest.raises(PunaError, match="no such file"):
            open_original(typo)
    assert hub.calls == []


def test_bad_requests(tmp_path):
    for path, repo, message in [
        (tmp_path, None, "without config.json"),
        (tmp_path, "o/m", "not both"),
        (None, "../m", "not a repository"),
        (None, "", "not a repository"),
    ]:
        with pytest.raises(PunaError, match=message):
            open_model(path, repo)
