"""Writes and reads safetensors files of fp32 a piece at a time, which that library cannot."""

import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import deserialize

Weights = dict[str, NDArray[np.float32]]

PIECE_VALUES = 16 << 20
_VALUE_BYTES = 4
_FLOATS = {"F16": np.float16, "F32": np.float32, "F64": np.float64}
_LENGTH_BYTES = 8  # before the header, which is padded to a multiple of this


class Streamed(NamedTuple):
    """A tensor whose values come in flat pieces. They are read once, before the next tensor's."""

    name: str
    shape: tuple[int, ...]
    pieces: Iterable[NDArray[np.float32]]

    @property
    def nbytes(self) -> int:
        return _VALUE_BYTES * math.prod(self.shape)

    def whole(self) -> NDArray[np.float32]:
        return np.concatenate([np.zeros(0, np.float32), *self.pieces]).reshape(self.shape)

    def skip(self) -> None:
        deque(self.pieces, maxlen=0)


def in_fp32(content: bytes, dtype: str) -> NDArray[np.float32]:
    """Reads the flat values of a tensor of one of safetensors' floating-point types."""
    if dtype == "BF16":  # which numpy lacks. It is the upper half of an fp32
        return (np.frombuffer(content, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(content, _FLOATS[dtype]).astype(np.float32, copy=False)


def load_in_fp32(content: bytes) -> Weights:
    stored = deserialize(content)  # type: ignore[no-untyped-call]
    return {name: in_fp32(one["data"], one["dtype"]).reshape(one["shape"]) for name, one in stored}


def streamed(weights: Mapping[str, NDArray[np.float32]]) -> list[Streamed]:
    return [Streamed(name, one.shape, [one.ravel()]) for name, one in weights.items()]


def in_memory(tensors: Iterable[Streamed]) -> Weights:
    return {one.name: one.whole() for one in tensors}


def in_shards(tensors: Iterable[Streamed], most_bytes: int) -> list[list[Streamed]]:
    """Groups tensors, in their order. One that is larger than a shard has its own."""
    shards: list[list[Streamed]] = []
    size = 0
    for one in tensors:
        if not shards or size + one.nbytes > most_bytes:
            shards.append([])
            size = 0
        shards[-1].append(one)
        size += one.nbytes
    return shards


def file_pieces(tensors: Sequence[Streamed]) -> Iterator[bytes | memoryview]:
    entries, end = {}, 0
    for one in tensors:
        start, end = end, end + one.nbytes
        entries[one.name] = {"dtype": "F32", "shape": one.shape, "data_offsets": (start, end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    yield len(header).to_bytes(_LENGTH_BYTES, "little") + header
    for one in tensors:
        for piece in one.pieces:
            yield piece.view(np.uint8).data


def read_tensors(file: IO[bytes], prefix: str = "") -> Iterator[Streamed]:
    """Yields the tensors whose names have that prefix, without it, and reads no further.

    The file's hash must have been verified.
    """

    def pieces(values: int) -> Iterator[NDArray[np.float32]]:
        for start in range(0, values, PIECE_VALUES):
            content = file.read(_VALUE_BYTES * min(PIECE_VALUES, values - start))
            yield np.frombuffer(content, np.float32)

    entries = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
    entries.pop("__metadata__", None)
    names = sorted(entries, key=lambda name: entries[name]["data_offsets"])
    while names and not names[-1].startswith(prefix):
        names.pop()
    for name in names:
        shape = tuple(entries[name]["shape"])
        one = Streamed(name.removeprefix(prefix), shape, pieces(math.prod(shape)))
        if name.startswith(prefix):
            yield one
        one.skip()  # whatever its reader has left
