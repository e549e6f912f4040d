"""Valid files of every kind, ways to damage them, and how far puna must then get.

The seeded tests and scripts/fuzz-readers differ only in where their `Random` gets its numbers.
"""

import json
import shutil
import struct
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cache
from math import prod
from types import SimpleNamespace

import numpy as np

from puna.commands.inspect_report import as_text, facts_of
from puna.commands.saved_chats import ChatFile
from puna.engine.logits_file import read_base, writing_base
from puna.engine.sampling import Sampler
from puna.engine.settings import Sampling
from puna.errors import PunaError
from puna.kernels.formats import FORMATS
from puna.kernels.formats.cache import CACHE_TYPES
from puna.kernels.scoring import distribution_type
from puna.models.architectures import describe, outline
from puna.models.checkpoints.reader import read_checkpoint
from puna.models.conversion.gguf_header import header, padding
from puna.models.conversion.imatrix import read_imatrix
from puna.models.conversion.to_folder import write_folder
from puna.models.gguf_file import read_gguf
from puna.models.lora import adapted
from puna.models.rearranging import of_floats
from puna.models.tokenizer import Tokenizer
from tests.models.checkpoints import CONFIGS, VOCABULARY, WIDTH, write_case
from tests.models.files import PROSE, sentencepiece_tokenizer
from tests.models.test_checkpoint_vocabulary import sentencepiece_model
from tests.tiny_model import all_logits, runner_for

INTEGERS = (
    0,
    1,
    2,
    3,
    6,
    16,
    20,
    33,
    48,
    64,
    96,
    255,
    513,
    1024,
    2**16,
    2**24,
    2**31 - 1,
    2**32,
    2**63 - 1,
    -1,
)
REALS = (0.0, -1.0, 0.5, -10.0, 1e-45, 1e-30, 1.0000001, 3e38, 1e300, np.inf, np.nan)
TEXTS = ("", "\x1b[2J\n", "\udc80", "yarn", "longrope", "llama", "gemma4", "gpt2", "F32", "U8", "hqq", "fp8")
OPTIONAL_KEYS = (
    *("general.alignment", "split.count", "general.sampling.top_k", "general.sampling.temp"),
    *(f"tokenizer.ggml.{key}" for key in ("suppress_tokens", "eot_token_id", "scores")),
    *(f"FAMILY.rope.scaling.{key}" for key in ("factor", "attn_factor", "yarn_log_multiplier", "type")),
    *(f"FAMILY.{key}" for key in ("nextn_predict_layers", "attention.scale", "final_logit_softcapping")),
)
UP = "blk.0.ffn_up.weight"


def overwritten(content, random, reach=None):
    """Cut short, or with a number written over some of its first `reach` bytes."""
    at, size = random.randrange(reach or len(content)), random.choice((0, 1, 1, 4, 8))
    number = random.choice(INTEGERS) if size > 1 else random.randrange(256)
    return content[:at] + (
        (size and (number % 256**size).to_bytes(size, "little") + content[at + size :]) or b""
    )


def other_value(value, random):
    """For GGUF. It is usually of the same kind as `value`, since other kinds do not get far."""
    if isinstance(value, list | np.ndarray) and len(value) and random.randrange(4):
        value = list(value) if isinstance(value, list) else np.array(value, np.result_type(value, np.int64))
        at = random.randrange(len(value))
        value[at] = random.choice(TEXTS if isinstance(value, list) else INTEGERS)
        return value[: random.choice((None, None, at))]
    kinds = "fiUa" + 8 * np.asarray(value).dtype.kind.replace("u", "i")
    match random.choice(kinds):
        case "f":
            return np.float64(random.choice(REALS))
        case "i":
            return np.int64(random.choice(INTEGERS))
        case "U":
            return random.choice(TEXTS)
        case "b":
            return not np.any(value)
    return np.full(random.randrange(5), random.choice(INTEGERS))


def other_json(value, random):
    """With one value, at any depth, replaced or removed."""
    if isinstance(value, dict | list) and value and random.randrange(8):
        value = value.copy()
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = other_json(value[key], random)
        if not random.randrange(8):
            del value[key]
        return value
    odd = (None, True, False, [], {}, [[]], [0, 2**70], {"a": 1}, 10**400)
    return random.choice(random.choice((INTEGERS, INTEGERS, REALS, TEXTS, odd)))


def gguf_bytes(metadata, tensors):
    data = (part for tensor in tensors.values() for part in (tensor.data.tobytes(), padding(tensor.nbytes)))
    return header(metadata, tensors) + b"".join(data)


def refitted(source):
    """With whatever tensors its metadata calls for, if they are small, so that odd sizes reach kernels."""
    with suppress(PunaError):
        shapes = dict(outline(source).tensor_shapes())
        if all(map(prod, shapes.values())) and sum(map(prod, shapes.values())) < 2**21:
            return source.tensors | {
                name: of_floats(np.resize(np.arange(-6, 7) / 64, shape), 16)
                for name, shape in shapes.items()
                if name not in source.tensors or source.tensors[name].shape != shape
            }
    return source.tensors


def damaged_gguf(source, random):
    metadata, tensors, way = dict(source.metadata), dict(source.tensors), random.randrange(8)
    if way == 0:
        return overwritten(gguf_bytes(metadata, tensors), random, len(header(metadata, tensors)))
    if way == 1:
        old = tensors.pop(name := random.choice(list(tensors)))
        shapes = old.shape, old.shape[::-1], (1, *old.shape), (*old.shape[:-1], random.choice(INTEGERS[:-1]))
        format = random.choice([format for format in FORMATS.values() if format.in_gguf])
        format, shape = random.choice((format, old.format)), random.choice(shapes)
        size = min(format.byte_count(prod(shape)), 2**20)
        new = SimpleNamespace(format=format, shape=shape, nbytes=size, data=np.resize(old.data, size))
        return gguf_bytes(metadata, tensors | {random.choice((name, name, f"{name[:-6]}bias")): new})
    optional = [key.replace("FAMILY", source.text("general.architecture")) for key in OPTIONAL_KEYS]
    for key in random.choices([*metadata, *optional], k=random.choice((1, 1, 2))):
        metadata[key] = other_value(metadata.get(key, 1), random)
        if not random.randrange(8):
            del metadata[key]
    return gguf_bytes(metadata, refitted(replace(source, metadata=metadata)) if way < 5 else tensors)


def damaged_file(name, content, random):
    start, end = (8, 8 + struct.unpack_from("<Q", content)[0]) if "safetensors" in name else (0, len(content))
    if name == "tokenizer.model" or not random.randrange(6):
        return overwritten(content, random, random.choice((end, len(content))))
    text = json.dumps(other_json(json.loads(content[start:end]), random)).encode()
    return struct.pack("<Q", len(text))[:start] + text + content[end:]


class Trials:
    """Each of `KINDS` damages a file and uses it. Anything but success or one line is a fault."""

    KINDS = ("gguf", "checkpoint", "scaled", "sentencepiece", "lora", "imatrix", "logits", "chat")

    def __init__(self, root, backend, runs=False):
        """If it `runs`, a model that loads also computes, which may mean compiling kernels."""
        self.root, self.backend, self.runs = root, backend, runs
        self._folder, self._model = cache(self._folder), cache(self._model)

    def refused(self, kind, random):
        try:
            with warnings.catch_warnings(action="error"):
                getattr(self, kind)(random)
        except PunaError:
            return True
        return False

    def gguf(self, random):
        source = read_gguf(self._write(damaged_gguf(self._model(random.choice(list(CONFIGS))), random)))
        facts = facts_of(source, None, None, CACHE_TYPES["f16"], CACHE_TYPES["f16"], whole=False)
        assert as_text(facts, whole=False).replace("\n", "").encode(errors="replace").decode().isprintable()
        self._use(source)

    def checkpoint(self, random):
        others = "tokenizer.json", "tokenizer_config.json", "generation_config.json", "model.safetensors"
        self._damage(self._folder(random.choice(list(CONFIGS))), ("config.json",) * 6 + others, random)

    def scaled(self, random):
        folder = self._folder("llama-3", random.choice(("FP8", "INT8", "HQQ4", "HQQ3")))
        self._damage(folder, ("config.json", "model.safetensors"), random)

    def sentencepiece(self, random):
        self._damage(self._folder("qwen3", "pieces"), ("tokenizer.model", "tokenizer_config.json"), random)

    def lora(self, random):
        base, shapes = self._model("llama-3"), {"a": (4, WIDTH), "b": (192, 4)}
        keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
        tensors = {f"{UP}.lora_{half}": of_floats(np.ones(shape)) for half, shape in shapes.items()}
        adapter = replace(base, metadata=keys | {"adapter.lora.alpha": 8.0}, tensors=tensors)
        self._use(adapted(base, [self._write(damaged_gguf(adapter, random))]))

    def imatrix(self, random):
        base, sums = self._model("llama-3"), of_floats(np.ones(WIDTH))
        legacy = struct.pack(f"<II{len(UP)}sII", 1, len(UP), UP.encode(), 1, WIDTH) + sums.data.tobytes()
        newer = replace(base, metadata={"general.architecture": ""}, tensors={f"{UP}.in_sum2": sums})
        content = damaged_gguf(newer, random) if random.randrange(2) else overwritten(legacy, random, 60)
        read_imatrix(self._write(content), base)

    def logits(self, random):
        with writing_base(path := self._write(b""), np.ones((2, 8), np.int32), VOCABULARY) as file:
            file.write(bytes(2 * 3 * distribution_type(VOCABULARY).itemsize))
        chunks, _ = read_base(self._write(overwritten(path.read_bytes(), random, 100)), VOCABULARY)
        assert 0 <= chunks.min() <= chunks.max() < VOCABULARY

    def chat(self, random):
        content = json.dumps([{"role": role, "content": PROSE} for role in ("user", "assistant")]).encode()
        file = ChatFile()
        file.write(None, file.read(self._write(damaged_file("chat", content, random))))

    def _folder(self, case, change=""):
        folder = write_case(self.root / f"{case} {change}", case)
        settings = {"eos_token_id": [3, 4], "top_k": 5, "temperature": 0.5, "suppress_tokens": [7]}
        (folder / "generation_config.json").write_text(json.dumps(settings))
        if change == "pieces":
            (folder / "tokenizer.json").unlink()
            (folder / "tokenizer.model").write_bytes(sentencepiece_model(sentencepiece_tokenizer()))
        elif change:
            write_folder(folder, folder := folder.with_suffix(".scaled"), change, np)
        return folder

    def _model(self, case):
        return read_checkpoint(self._folder(case), case)

    def _write(self, content):
        """As a new file, since the last may still be mapped."""
        (path := self.root / "damaged").unlink(missing_ok=True)
        path.write_bytes(content)
        return path

    def _damage(self, folder, names, random):
        name, copy = random.choice(names), self.root / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(folder, copy)
        (copy / name).write_bytes(damaged_file(name, (folder / name).read_bytes(), random))
        self._use(read_checkpoint(copy, "damaged"))

    def _use(self, source):
        describe(source)
        tokenizer = Tokenizer(source)
        Sampler(Sampling(), source, tokenizer)
        tokens = tokenizer.encode(PROSE, parse_special=True)
        assert all(isinstance(tokenizer.piece(token), bytes) for token in range(tokenizer.size))
        runner = runner_for(source, self.backend)
        if self.runs:
            all_logits(runner, [0, *tokens[:20]], 20)
