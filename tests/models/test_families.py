"""Each family's tiny checkpoint against the logits that scripts/reference-families saved from transformers."""

import numpy as np
import pytest

from puna.models.checkpoint import read_checkpoint
from puna.models.conversion import convert
from puna.models.gguf_file import read_gguf
from tests.kernels.oracle import nmse
from tests.models.checkpoints import COLUMNS, CONFIGS, REFERENCE, write_case
from tests.tiny_model import all_logits, runner_for

BOUND = 1e-4


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def source(case):
        if not (path := root / f"{case}.gguf").exists():
            convert(read_checkpoint(write_case(root / case, case), case), path, None)
        return read_gguf(path)

    return source


def error(source, case, backend, step_tokens=512):
    with np.load(REFERENCE) as reference:
        tokens, expected = reference[f"{case} tokens"].tolist(), reference[f"{case} logits"]
    logits = all_logits(runner_for(source, backend), tokens, step_tokens)
    return nmse(logits[:, COLUMNS], expected.astype(np.float64))


@pytest.mark.parametrize("step_tokens", [512, 37, 1], ids=["whole", "chunked", "singly"])
@pytest.mark.parametrize("case", CONFIGS)
def test_logits_match_transformers(backend, converted, case, step_tokens):
    assert error(converted(case), case, backend, step_tokens) < BOUND
