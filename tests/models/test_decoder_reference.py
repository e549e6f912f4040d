"""A real model against transformers. scripts/reference-logits says how to run it."""

import os

import numpy as np
import pytest

from puna.engine.model import open_source
from tests.kernels.oracle import nmse
from tests.tiny_model import all_logits, model_for

MODEL, REFERENCE = os.environ.get("PUNA_TEST_MODEL"), os.environ.get("PUNA_TEST_REFERENCE")


@pytest.mark.skipif(not (MODEL and REFERENCE), reason="needs PUNA_TEST_MODEL and PUNA_TEST_REFERENCE")
@pytest.mark.parametrize("step_tokens", [512, 37, 1])
def test_float_weights_match_transformers(backend, step_tokens):
    reference = np.load(REFERENCE)
    model = model_for(open_source(MODEL, None), backend)
    tokens = model.encode(str(reference["text"]))
    assert tokens == reference["tokens"].tolist()
    error = nmse(all_logits(model.runner, tokens, step_tokens), reference["logits"].astype(np.float64))
    print(f"\n{model.device}, {len(tokens)} tokens in steps of {step_tokens}: NMSE {error:.2e}")
    assert error < 1e-4
