"""A batch job on Ray Data, with an engine on each GPU or, without GPUs, on each node."""

import asyncio
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import pyarrow
import ray
from ray.data.block import BlockMetadata

from puna.errors import PunaError
from puna.kernels.rounding import ceil_div
from puna.server.batch import answer_lines
from puna.server.batch_files import Line, read_lines
from puna.server.responder import Responder

BLOCK_LINES = 512
BLOCK_BYTES = 16 << 20
RETRIES = 3
"""Of one block, whose worker has died."""

Load = Callable[[int], Responder]
"""Is given the number of cores that the engine has."""


class _Block(NamedTuple):
    offset: int
    first: int
    ordinal: int
    lines: int


def answer_on_ray(load: Load, settings: str, path: Path, todo: range, gpus: bool) -> Iterator[list[bytes]]:
    """The records of the requests at `todo`, in order. Only this node needs the file."""
    with redirect_stdout(sys.stderr), _connection():
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        cards = sum(int(node.get("GPU", 0)) for node in nodes) if gpus else 0
        if not (engines := cards or len(cores)):
            raise PunaError("the Ray cluster has no node with a CPU or a GPU to run on")
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # retries have no other setting
        source = _File(path.absolute(), _blocks(path, todo, engines))
        lines = ray.data.read_datasource(
            source, override_num_blocks=len(source.blocks), concurrency=1, num_cpus=0
        )
        records = lines.map_batches(
            _Engine,
            fn_constructor_args=(partial(load, min(cores, default=1)), settings),
            # Two blocks at once, so that one fills the steps while the other ends.
            compute=ray.data.ActorPoolStrategy(size=engines, max_concurrent_calls_per_actor=2),
            batch_size=1,  # a row holds a whole block
            batch_format="pyarrow",
            num_gpus=1 if cards else 0,
            num_cpus=0 if cards else min(cores),
            max_task_retries=RETRIES,
        )
        try:
            for block in records.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                if "failure" in block.column_names:
                    raise PunaError(f"on a Ray worker: {block['failure'][0].as_py()}")
                yield block["record"].to_pylist()
        except ray.exceptions.RayActorError as error:
            raise PunaError(
                "Ray's workers keep dying on the same lines, perhaps for want of memory; "
                "the records so far are kept, so run the job again to resume it, without --ray to see why"
            ) from error
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise PunaError(f"Ray gave up: {cause} Run the job again to resume it") from error


@contextmanager
def _connection() -> Iterator[None]:
    """To the cluster that RAY_ADDRESS names, or to a new one on this machine."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    try:
        # Even with the dashboard and the statistics off, that process would query cloud metadata addresses.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init(address, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise PunaError(f"cannot use Ray at {address}: {str(error).splitlines()[0]}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _blocks(path: Path, todo: range, engines: int) -> list[_Block]:
    """A short job gets short blocks, so that every engine has some."""
    blocks: list[_Block] = []
    most, offset, first = min(BLOCK_LINES, ceil_div(len(todo), 4 * engines)), 0, 1
    with path.open("rb") as file:
        for line in read_lines(file):
            if line.ordinal in todo:
                if not blocks or blocks[-1].lines == most or offset - blocks[-1].offset > BLOCK_BYTES:
                    blocks.append(_Block(offset, first, line.ordinal, 0))
                blocks[-1] = blocks[-1]._replace(lines=blocks[-1].lines + 1)
            offset, first = file.tell(), line.number + 1
    return blocks


class _File(ray.data.Datasource):  # type: ignore[misc]
    supports_distributed_reads = False

    def __init__(self, path: Path, blocks: list[_Block]) -> None:
        super().__init__()
        self.path, self.blocks = path, blocks

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, **_: object) -> list[Any]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(partial(_read, self.path, block), unknown) for block in self.blocks]


def _read(path: Path, block: _Block) -> list[Any]:
    with path.open("rb") as file:
        file.seek(block.offset)
        columns = zip(*islice(read_lines(file, block.first, block.ordinal), block.lines), strict=True)
    return [pyarrow.table({name: [column] for name, column in zip(Line._fields, columns, strict=True)})]


class _Engine:
    def __init__(self, load: Callable[[], Responder], settings: str) -> None:
        self._load, self._settings = load, settings

    @cached_property
    def _responder(self) -> Responder:
        """Loaded for the first block, so that a crash counts against its retries."""
        return self._load()

    async def __call__(self, block: Any) -> Any:
        try:
            responder = self._responder
        except (PunaError, OSError) as error:  # Ray would bury it in a traceback
            return pyarrow.table({"failure": [str(error)]})
        lines = map(Line, *(block[name][0].as_py() for name in Line._fields))
        records = []
        for due in answer_lines(responder, self._settings, lines):
            records += due
            await asyncio.sleep(0)
        return pyarrow.table({"record": pyarrow.array(records, pyarrow.large_binary())})
