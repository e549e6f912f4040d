"""A model on two devices. Without a GPU, a second CPU backend plays its part."""

from dataclasses import replace

import numpy as np
import pytest

from puna import OutOfMemoryError, PunaError, Sampling, load
from puna.engine import devices
from puna.engine.hold import Feed, chunked
from puna.engine.placement import Fitter, Placement
from puna.engine.runner import Runner
from puna.kernels.cpu.backend import CpuBackend
from puna.kernels.formats import FORMATS
from puna.kernels.split.backend import SplitBackend
from puna.kernels.split.panels import origins
from puna.models.architectures import describe
from puna.models.loader import Part
from puna.models.random_weights import random_model
from tests.engine.small_models import NAMES, small_source
from tests.kernels.oracle import nmse, random_tensor
from tests.tiny_model import random_tokens, read_logits, runner_for

TOKENS = random_tokens(140)


class SameMemory:
    """The link between two CPU backends. A streamed matrix is NaN except from its arrival to the next."""

    def __init__(self, main):
        self._main, self._landings, self.arrivals = main, {}, 0

    def mirror(self, count, width):
        return (rows := self._main.rows(count, width)), rows

    def reserve(self, matrices):
        for hosted in matrices:
            parts = tuple(replace(part, data=np.full_like(part.data, 255)) for part in hosted.matrix.parts)
            self._landings[hosted] = replace(hosted.matrix, parts=parts)
        return True

    def streamed(self, matrix):
        return self._landings.get(matrix)

    def send(self, groups):
        yield
        for group in groups:
            self.arrivals += 1
            for hosted, landing in self._landings.items():
                for to, source in zip(landing.parts, hosted.matrix.parts, strict=True):
                    to.data[:] = source.data if hosted in group else 255
            yield

    def close(self):
        self._landings.clear()


@pytest.fixture(scope="module")
def host():
    host = CpuBackend(threads=2, poison=True)
    yield host
    host.close()


@pytest.fixture
def link(backend):
    if backend.name == "CPU":
        link = SameMemory(backend)
    else:
        from puna.kernels.split.bus import Bus

        link = Bus(backend.gpu)
    yield link
    backend.synchronize()
    link.close()


def split_runner(source, backend, host, link, placement):
    split = SplitBackend(backend, host, link)
    decoder = devices.load_split(source, describe(source), split, placement)
    assert split.prepare_streaming()
    return Runner(decoder, split)


def mixed_logits(runner):
    """From long steps with no, few and many logits, a short step, and tokens one at a time."""
    with runner.cache.hold() as hold:
        cuts = (
            (0, 40, 0),
            (40, 80, 3),
            (80, 130, 50),
            (130, 137, 2),
            *((i, i + 1, 1) for i in (137, 138, 139)),
        )
        steps = (step for a, b, logits in cuts for step in chunked([Feed(hold, TOKENS[a:b], logits)], 64))
        return np.vstack([read_logits(runner, step) for step in steps])


@pytest.mark.parametrize("name", NAMES)
def test_any_split_gives_the_logits_of_the_whole(backend, host, link, name):
    source = small_source(name)
    whole = mixed_logits(runner_for(source, backend))
    for gpu_layers, cpu_experts, gpu_embedding in (1, 0, False), (2, 2, True):
        runner = split_runner(
            source, backend, host, link, Placement(2, gpu_layers, cpu_experts, gpu_embedding)
        )
        assert nmse(mixed_logits(runner), whole) < (1e-10 if backend.name == "CPU" else 1e-5)


def test_only_long_steps_stream(host):
    link = SameMemory(host)
    runner = split_runner(small_source("qwen3-30b-a3b"), host, host, link, Placement(2, 3, 2, False))
    for count, arrivals in (1, 0), (32, 0), (33, 2):
        link.arrivals = 0
        runner.forward([runner.cache.hold().span(TOKENS[:count], count)])
        assert link.arrivals == arrivals


def test_an_interrupted_step_leaves_both_devices_usable(backend, host, link, monkeypatch):
    runner = split_runner(small_source("llama-8b"), backend, host, link, Placement(2, 1, 0, False))
    before, run, calls = mixed_logits(runner), host._pool.run, iter(range(100))

    def interrupted(*arguments, **keywords):
        if next(calls) == 2:
            raise KeyboardInterrupt
        run(*arguments, **keywords)

    monkeypatch.setattr(host._pool, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mixed_logits(runner)
    backend.synchronize()
    assert np.array_equal(mixed_logits(runner), before)


@pytest.mark.parametrize("name", FORMATS)
def test_the_table_undoes_the_cpus_panels(host, name):
    tensor = random_tensor(name, 21, 512, 0)
    format, lanes = tensor.format, host.isa.lanes
    [part] = host.load_matrix([tensor]).parts
    at, lane_bytes, shift, mask = origins(format, lanes).transpose(2, 0, 1)
    blocks = part.data.reshape(len(part.data), -1, lanes * format.block_bytes).astype(np.int32)
    rows = [(blocks[..., at + lane * lane_bytes] << 8 >> shift & mask).sum(-1) for lane in range(lanes)]
    assert np.array_equal(np.stack(rows, 1).reshape(-1)[: tensor.nbytes], tensor.data)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("mapped", [False, True], ids=["panels", "mapped"])
def test_streamed_weights_equal_loaded_ones(backend, link, name, mapped, monkeypatch):
    if backend.name == "CPU":
        pytest.skip("only a GPU repacks what it is sent")
    monkeypatch.setattr("puna.kernels.split.bus.PIECE_BYTES", 1 << 15)
    split = SplitBackend(backend, host := CpuBackend(threads=1, repack_bytes=0 if mapped else None), link)
    tensor = random_tensor(name, 1003, 512, 0)
    hosted = split.hosting.load_matrix([tensor])
    assert split.prepare_streaming()
    streamed = link.streamed(hosted)
    list(link.send([[hosted]]))
    assert np.array_equal(backend.dequantize(streamed), backend.dequantize(backend.load_matrix([tensor])))
    host.close()


def fitter(name):
    source = random_model(f"random:{name}:Q4_0")
    return Fitter(source, describe(source)), source


def test_the_last_layers_go_to_the_gpu_and_the_first_experts_to_the_cpu():
    parts = [Part(layer, role) for role in ("layer", "experts") for layer in range(4)]
    assert [Placement(4, 4, 2).on_gpu(part) for part in parts] == [0, 1, 1, 1, 0, 0, 1, 1]


class Card:
    """A GPU with so much memory, which the CPU stands in for."""

    name = "CUDA"

    def __init__(self, backend, free):
        self._backend, self.free_bytes, self.close = backend, lambda: free, lambda: None

    def __getattr__(self, name):
        return getattr(self._backend, name)


@pytest.mark.parametrize("name", ["llama-8b", "qwen3-30b-a3b"])
def test_the_fit_is_the_first_that_leaves_headroom(host, name):
    counter, source = fitter(name)
    layers, wishes, notes = len(describe(source).layers), devices.Wishes(*[None] * 5, "auto"), []
    assert devices._choose(counter, Card(host, source.weight_bytes + 2**30), wishes, notes.append).whole
    assert not notes
    chosen = [devices._choose(counter, Card(host, gib * 2**30), wishes, notes.append) for gib in (5, 4, 3)]
    for placement, gib in zip(chosen, (5, 4, 3), strict=True):
        assert 0.5 < gib - counter.weight_bytes(placement) / 2**30 < 2.2
    if name == "llama-8b":
        assert chosen[0].gpu_layers > chosen[1].gpu_layers > chosen[2].gpu_layers
    else:
        assert chosen[0].cpu_experts < chosen[1].cpu_experts and chosen[1].gpu_layers == layers + 1
    longer = devices._choose(counter, Card(host, 5 * 2**30), wishes._replace(context=16384), notes.append)
    assert counter.weight_bytes(longer) < counter.weight_bytes(chosen[0]) - 2**29
    assert "16,384" in notes[-1]
    assert (
        devices._choose(counter, Card(host, 5 * 2**30), wishes._replace(context=10**6), notes.append)
        == chosen[0]
    )
    assert "1,000,000 tokens does not fit" in notes[-2]


def test_loading_says_what_it_chose_and_refuses_what_cannot_fit(host, monkeypatch):
    source, notes, opened = small_source("qwen3-30b-a3b"), [], devices.open_backend

    def answer(free, **keywords):
        monkeypatch.setattr("puna.engine.model.open_backend", lambda *_: Card(host, free))
        monkeypatch.setattr(devices, "open_backend", opened)
        with load(source, threads=1, notify=notes.append, **keywords) as model:
            generation = model.generate(TOKENS, max_tokens=8, sampling=Sampling(temperature=0))
            "".join(generation)
            return generation.tokens

    monkeypatch.setattr(
        devices, "_beside_cpu", lambda gpu, _: SplitBackend(gpu, CpuBackend(threads=1), SameMemory(host))
    )
    whole = answer(2**31)
    assert answer(2**31, gpu_layers=1, draft=source, lookup=True) == whole
    notes.clear()
    assert (answer(2**31, gpu_layers=2, cpu_experts=99), len(notes)) == (whole, 1)
    assert "2 of 3 layers on the GPU, without the experts of the first 2 (-ngl 2 -ncmoe 2)" in notes[0]
    assert answer(2**20) == whole and "so it is not used" in notes[1]
    with pytest.raises(OutOfMemoryError, match="lower -ngl"):
        answer(2**20, gpu_layers=99)
    with pytest.raises(OutOfMemoryError, match="-dev none"):
        answer(2**20, device="CUDA0")
    with pytest.raises(PunaError, match="gpu_layers should be at least 0"):
        answer(2**31, gpu_layers=-1)
