import re
import struct

import numpy as np
import pytest

from puna.models.tokenizer import Tokenizer
from tests.tiny_model import AWKWARD, reference_logits, tiny_source, vector, write_tiny

TEXT = "the quick brown fox jumps over a lazy dog, \\n and <|end_of_text|> is only text. " * 3
CONTEXT = 32


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT + "\n")
    return ("-f", tmp_path / "text.txt", "-c", CONTEXT)


@pytest.fixture
def base(puna, tiny, text, tmp_path):
    assert puna("perplexity", "-m", tiny, *text, "--kl-divergence-base", tmp_path / "base.kld").code == 0
    return tmp_path / "base.kld"


def expected(source):
    """The chunks, and for each scored token its loss and all the log-probabilities."""
    tokens = Tokenizer(source).encode(TEXT)
    chunks = np.reshape(tokens[: len(tokens) // CONTEXT * CONTEXT], (-1, CONTEXT))
    logits = np.vstack([reference_logits(source, [513, *chunk[1:]])[16:31] for chunk in chunks])
    log_p = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return chunks, -log_p[np.arange(len(log_p)), chunks[:, 17:].ravel()], log_p


def figures(out, label):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", out.split(label)[1].splitlines()[0])]


@pytest.mark.parametrize("micro_batch", [512, 70, 7])
def test_perplexity_follows_llama_cpps_rules(puna, tiny, text, micro_batch):
    out = puna("perplexity", "-m", tiny, *text, "-ub", micro_batch).out
    chunks, losses, _ = expected(tiny_source())
    value = np.exp(losses.mean())
    error = value * np.sqrt((np.mean(losses**2) - losses.mean() ** 2) / (len(losses) - 1))
    assert re.fullmatch(r"(\[\d\]\d+\.\d{4},)+\nFinal estimate: PPL = \d+\.\d{4} \+/- \d+\.\d{5}\n", out)
    assert figures(out, "PPL =") == pytest.approx([value, error], rel=2e-3)
    assert out.count("[") == len(chunks) > 3
    assert puna("perplexity", "-m", tiny, *text, "--chunks", 2).out.count("[") == 2


def test_the_base_file_has_llama_cpps_layout(base):
    chunks, _, log_p = expected(tiny_source())
    content = base.read_bytes()
    header = struct.pack(f"<8s3i{chunks.size}i", b"_logits_", CONTEXT, 515, len(chunks), *chunks.ravel())
    assert content.startswith(header)
    rows = np.array(list(struct.iter_unpack("<2f516H", content[len(header) :])))
    stored = rows[:, 1:2] + rows[:, :1] * rows[:, 2:-1]
    assert np.abs(stored - np.maximum(log_p, log_p.max(axis=1, keepdims=True) - 16)).max() < 0.02


def test_divergence_from_a_base(puna, base, tmp_path):
    changed = {"tensors": {"blk.0.ffn_norm.weight": vector([1.2] * 256)}}
    other = write_tiny(tmp_path / "other.gguf", **changed)
    out = puna("perplexity", "-m", other, "--kl-divergence-base", base, "--kl-divergence", "-ub", 20).out
    (_, base_losses, log_base), (_, losses, log_p) = expected(tiny_source()), expected(tiny_source(**changed))
    divergences = (np.exp(log_base) * (log_base - log_p)).sum(axis=1)
    shifts = 100 * (np.exp(-losses) - np.exp(-base_losses))
    for label, value in {
        "Mean PPL(base)": np.exp(base_losses.mean()),
        "Mean PPL(Q)/PPL(base)": np.exp((losses - base_losses).mean()),
        "Cor(ln(PPL(Q)), ln(PPL(base)))": 100 * np.corrcoef(losses, base_losses)[0, 1],
        "Mean    KLD": divergences.mean(),
        "Median  KLD": np.median(divergences),
        "Maximum KLD": divergences.max(),
        "RMS Δp    :": np.sqrt(np.mean(shifts**2)),
        "Same top p:": 100 * np.mean(log_p.argmax(axis=1) == log_base.argmax(axis=1)),
    }.items():
        assert figures(out, label)[0] == pytest.approx(value, rel=0.02), label


def test_a_base_that_does_not_fit(refusal, tiny, base, tmp_path):
    compare = ("--kl-divergence-base", base, "--kl-divergence")
    smaller = write_tiny(tmp_path / "smaller.gguf", shape=AWKWARD)
    assert "515 tokens, the model's 301" in refusal("perplexity", "-m", smaller, *compare)
    assert "written with -c 32, not 64" in refusal("perplexity", "-m", tiny, *compare, "-c", 64)
    whole = base.read_bytes()
    for content, message in (
        (whole[:-1], "incomplete"),
        (whole[:20] + struct.pack("<i", 515) + whole[24:], "outside the vocabulary"),
        (whole[:8] + struct.pack("<i", -1) + whole[12:], "damaged"),
        (b"GGUF" * 9, "not a file of logits"),
    ):
        base.write_bytes(content)
        assert message in refusal("perplexity", "-m", tiny, *compare)


def test_no_file_is_lost(refusal, tiny, text, base, tmp_path):
    assert "left alone" in refusal("perplexity", "-m", tiny, *text, "--kl-divergence-base", text[1])
    damaged = write_tiny(tmp_path / "nan.gguf", tensors={"output_norm.weight": vector([np.nan] * 256)})
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "chunk 1 are NaN" in refusal("perplexity", "-m", damaged, *text, "--kl-divergence-base", base)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_windows_file_is_named_as_one(puna, tiny, text):
    text[1].write_bytes(b"\xef\xbb\xbf" + TEXT.encode() + b"\r\n")
    err = puna("perplexity", "-m", tiny, *text).err
    assert ("byte order mark" in err, "CRLF" in err) == (True, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-c", 512], "a context of 512 needs 1024"),
        (["-c", 2], "at least 3"),
        (["--chunks", 0], "--chunks"),
        (["--kl-divergence"], "needs --kl-divergence-base"),
        (["--kl-divergence", "--kl-divergence-base", "absent.kld"], "absent.kld: No such file"),
        (["--kl-divergence-base", "absent/base.kld"], "no folder"),
        (["-f", "absent.txt"], "absent.txt: No such file"),
    ],
)
def test_refusals(refusal, tiny, text, flags, message):
    assert message in refusal("perplexity", "-m", tiny, *text, *flags)
