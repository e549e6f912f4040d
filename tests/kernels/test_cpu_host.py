"""The CPU backend and the machine around it: limits, memory and the kernel cache."""

import mmap
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from puna.errors import OutOfMemoryError
from puna.kernels.cpu import compiler, host
from puna.kernels.cpu.backend import CpuBackend
from puna.kernels.cpu.isa import ISAS
from puna.kernels.cpu.pool import work
from tests.kernels.harness import same_bits
from tests.kernels.oracle import random_rows, random_tensor
from tests.kernels.test_matmul import Product

GIB = 1 << 30
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's files")


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@linux
@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 6),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 6),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "10000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 200000,
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
            2,
        ),
    ],
)
def test_threads_default_to_the_usable_physical_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 4, 8, 9, 10, 13})
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    topology = {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    assert host.usable_cores(machine(tmp_path, topology | files)) == cores


@linux
@pytest.mark.parametrize(("limit", "free"), [("max", 8 * GIB), (4 * GIB, 3 * GIB), (GIB // 2, 0)])
def test_free_memory_respects_the_control_group(tmp_path, limit, free):
    files = {
        "proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable:   {8 << 20} kB",
        "proc/self/cgroup": "0::/job",
        "sys/fs/cgroup/job/memory.max": limit,
        "sys/fs/cgroup/job/memory.stat": f"anon {GIB}\nfile {2 * GIB}",
    }
    assert host.available_bytes(machine(tmp_path, files)) == free


@pytest.fixture
def cpu():
    backend = CpuBackend(threads=2, poison=True)
    yield backend
    backend.close()


def test_too_much_memory_is_an_error(cpu):
    with pytest.raises(OutOfMemoryError, match="MiB more are needed"):
        cpu.grow(None, 4 * cpu.free_bytes())


def in_a_file(tensor, path, access):
    path.write_bytes(b"\0" * 34 + tensor.data.tobytes())
    with path.open("rb") as file:
        return replace(tensor, data=np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), np.uint8)[34:])


@pytest.mark.parametrize("tokens", [1, 17])
@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "F32"])
def test_weights_that_do_not_fit_run_from_their_file(cpu, tmp_path, name, tokens):
    parts = [in_a_file(random_tensor(name, 203, 512, i), tmp_path / str(i), mmap.ACCESS_READ) for i in (0, 1)]
    tight = CpuBackend(threads=2, poison=True, repack_bytes=parts[0].data.size)
    assert [part.mapped for part in tight.load_matrix(parts).parts] == [False, True]
    x = random_rows(tokens, 512)
    assert same_bits(*(Product(backend, "gated", parts, tokens).run(x) for backend in (cpu, tight)))
    assert same_bits(*(backend.dequantize(backend.load_matrix(parts[:1])) for backend in (cpu, tight)))
    tight.close()


def test_loading_keeps_changes_to_a_private_map(cpu, tmp_path):
    tensor = in_a_file(random_tensor("F32", 64, 512), tmp_path / "weights", mmap.ACCESS_COPY)
    tensor.data[:] = 0
    cpu.load_matrix([tensor])
    assert not tensor.data.any()


def test_a_cached_kernel_is_not_built_again_but_another_processors_is(tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_CACHE", str(tmp_path))
    built, build = [], compiler.build_object
    monkeypatch.setattr(compiler, "build_object", lambda *what: built.append(what[1]) or build(*what))
    here, elsewhere = ISAS["generic"], replace(ISAS["generic"], lanes=8)
    for isa in here, here, elsewhere, here:
        compiler.Compiler(isa).kernel(work)
    assert built == [here, elsewhere]


def start_a_matmul(cache):
    code = (
        "from puna.kernels.cpu.backend import CpuBackend; from tests.kernels.test_matmul import check, make;"
        "check(make(CpuBackend(2), 'project', 'Q4_0', 64, 64, 1))"
    )
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"PUNA_CACHE": str(cache)})


def test_the_cache_survives_a_race_and_damage(tmp_path):
    assert [process.wait() for process in [start_a_matmul(tmp_path) for _ in range(3)]] == [0, 0, 0]
    entries = {path: path.read_bytes() for path in (tmp_path / "cpu").iterdir()}
    assert len(entries) == 4
    for index, (path, content) in enumerate(entries.items()):
        path.write_bytes(content[: index * 200] if index % 2 else content[:-99] + bytes(range(99)))
    assert start_a_matmul(tmp_path).wait() == 0
    assert all(path.read_bytes() == content for path, content in entries.items())


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert start_a_matmul(tmp_path / "file" / "cache").wait() == 0
