"""What only the GPU has: graphs, dependent launch, stream-k and memory that can run out."""

from collections import Counter
from contextlib import closing
from itertools import product

import pytest

from puna.errors import OutOfMemoryError
from tests.conftest import open_gpu
from tests.kernels.harness import same_bits
from tests.kernels.oracle import nmse
from tests.kernels.test_matmul import OPERATIONS, check, make
from tests.tiny_model import all_logits, random_tokens, reference_logits, runner_for, tiny_source


@pytest.mark.parametrize("step_tokens", [150, 5, 1])
def test_cuda_graphs_and_dependent_launch_change_no_bit(pytestconfig, step_tokens):
    def logits(**switches):
        runner = runner_for(tiny_source(["Q4_K", "Q6_K", "Q4_K"]), open_gpu(pytestconfig, **switches))
        return all_logits(runner, random_tokens(150), step_tokens)

    plain = logits(graphs=False, dependent_launch=False)
    assert abs(plain).max() < float("inf")
    for switches in {"graphs": False}, {"dependent_launch": False}, {}:
        assert same_bits(logits(**switches), plain)


@pytest.mark.parametrize("changes", [{"stream_k": False}, {"sm_count": 7}, {"sm_count": 300}], ids=str)
@pytest.mark.parametrize(
    ("operation", "tokens"), [("project", 1), ("gated", 17), *product(OPERATIONS, [300])]
)
def test_cuda_matmuls_on_any_grid(pytestconfig, changes, operation, tokens):
    check(make(open_gpu(pytestconfig, **changes), operation, "Q4_K", 2600, 2048, tokens))


@pytest.mark.parametrize("piece_bytes", [1, 1 << 15], ids=["less than a strip", "some strips"])
@pytest.mark.parametrize("operation", ["project", "gated"])
def test_cuda_weights_arrive_in_many_pieces(pytestconfig, monkeypatch, operation, piece_bytes):
    backend = open_gpu(pytestconfig)
    for module in "matrix", "uploader":
        monkeypatch.setattr(f"puna.kernels.cuda.{module}.PIECE_BYTES", piece_bytes)
    check(make(backend, operation, "Q4_K", 2603, 512, 1))


def test_cuda_memory_runs_out_in_one_line_and_comes_back(pytestconfig):
    backend = open_gpu(pytestconfig)
    with pytest.raises(OutOfMemoryError, match=r"out of memory: 1,048,576 MiB more needed, [\d,]+ MiB free$"):
        backend.grow(None, 1 << 40)
    check(make(backend, "project", "Q8_0", 16, 32, 1))


@pytest.mark.parametrize("step_tokens", [2, 3, 5, 8])
@pytest.mark.parametrize("formats", [["F16"], ["Q4_K"], ["Q6_K", "F16", "F16", "Q8_0", "Q4_0"]], ids="+".join)
def test_cuda_kernels_stage_for_their_successors(pytestconfig, formats, step_tokens):
    """On few SMs, even a tiny model's matrices share out evenly in whole slices."""
    source, tokens = tiny_source(formats), random_tokens(300 // step_tokens * step_tokens)
    with closing(open_gpu(pytestconfig, sm_count=4)) as backend:
        runner = runner_for(source, backend)
        error = nmse(all_logits(runner, tokens, step_tokens), reference_logits(source, tokens))
        [(record, _)] = runner._records.values()
    stagers = Counter(dict(launch.kernel.program.defines).get("STAGER") for launch in record.launches)
    assert stagers["PREDECESSOR"] >= (7 if len(formats) == 1 else 2)
    assert error < (1e-4 if formats == ["F16"] else 9 * 2e-4)  # as in test_decoder.py
