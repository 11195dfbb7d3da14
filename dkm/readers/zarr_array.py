"""One Zarr array, of version 2 or 3, sharded or not.

Chunks are decoded straight into their place in a block, on the calling thread. Zarr's own pipeline
copies each chunk twice and passes it through one event loop, so it reads only the uncommon codecs.
"""

import gzip
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import zarr
from numcodecs.compat import ensure_contiguous_ndarray

from dkm.boxes import Box, extent, pieces, regular_starts, within
from dkm.errors import InputError
from dkm.readers.arrays import BFLOAT16, Array, as_float32
from dkm.readers.zarr_store import ByteRange, ChunkStore
from dkm.storage.location import is_storage_error, redact

_ABSENT = 2**64 - 1  # in a shard's index
_SHORT_ROW_BYTES = 64
_COMPRESSORS = {"blosc": numcodecs.Blosc, "gzip": numcodecs.GZip, "zstd": numcodecs.Zstd}
_MARK = np.frombuffer(b"\x9e\x37\x79\xb9\x7f\x4a\x7c\x15", np.uint8)
_CHECKSUM = "crc32c"


@dataclass(frozen=True)
class Decoder:
    shape: tuple[int, ...]
    dtype: np.dtype  # in the stored byte order
    order: tuple[int, ...]  # the axes, slowest first, as stored
    steps: tuple[Any, ...]  # numcodecs codecs or `_CHECKSUM`, in the order of decoding

    @classmethod
    def of(cls, codecs: list[Any], shape: tuple[int, ...], dtype: np.dtype) -> "Decoder | None":
        """From the codecs of a version 3 array; None if one of them is uncommon."""
        order = tuple(range(len(shape)))
        steps = []
        for codec in codecs:
            name, configuration = codec["name"], codec.get("configuration", {})
            if name == "transpose":
                order = tuple(order[axis] for axis in configuration["order"])
            elif name == "bytes":
                dtype = dtype.newbyteorder(">" if configuration.get("endian") == "big" else "<")
            elif name == _CHECKSUM:
                steps.append(name)
            elif name in _COMPRESSORS:
                steps.append(_COMPRESSORS[name]())
            else:
                return None
        return cls(shape, dtype, order, tuple(reversed(steps)))

    def fits(self, out: np.ndarray) -> bool:
        """Whether `out` is laid out as a whole stored chunk."""
        return (
            out.shape == self.shape
            and out.dtype == self.dtype
            and out.transpose(self.order).flags.c_contiguous
        )

    def empty(self) -> np.ndarray:
        stored = np.empty([self.shape[axis] for axis in self.order], self.dtype)
        return stored.transpose(np.argsort(self.order))

    def bytes_of(self, chunk: np.ndarray) -> np.ndarray:
        return chunk.transpose(self.order).reshape(-1).view(np.uint8)

    def decode(self, data: Any, chunk: np.ndarray) -> None:
        """Fill a chunk that `fits`. Any exception means that the data is damaged."""
        out = self.bytes_of(chunk)
        for step in self.steps[:-1]:
            data = _undo(step, data)
        for step in self.steps[-1:]:
            if isinstance(step, numcodecs.Blosc | numcodecs.Zstd) and out.size >= _MARK.size:
                # These fill a part of `out` without complaint if the chunk is too short.
                out[-_MARK.size :] = _MARK
                _undo(step, data, out)
                if out[-_MARK.size :].tobytes() != _MARK.tobytes():
                    return
            data = _undo(step, data)
        data = _as_bytes(data)
        if data.size != out.size:
            raise ValueError(f"it holds {data.size:,} bytes of values, not {out.size:,}")
        out[:] = data


def _undo(step: Any, data: Any, out: np.ndarray | None = None) -> Any:
    if step == _CHECKSUM:
        data = _as_bytes(data)
        body, checksum = data[:-4], data[-4:]
        if google_crc32c.value(body) != int.from_bytes(checksum, "little"):
            raise ValueError("its checksum does not match")
        return body
    if isinstance(step, numcodecs.Blosc):
        # Blosc trusts the length in its header, and would read past a chunk that was cut short.
        data = _as_bytes(data)
        if data.size < max(16, int.from_bytes(data[12:16], "little")):
            raise ValueError("it is cut short")
    return step.decode(data, out)


def _as_bytes(data: Any) -> np.ndarray:
    return ensure_contiguous_ndarray(data).view(np.uint8)


class ZarrArray(Array):
    starts: tuple[range, ...]

    def __init__(self, array: zarr.Array) -> None:
        self.store = ChunkStore(array.store_path)
        self.name = redact(str(self.store.folder or _remote_name(array)))
        metadata: dict[str, Any] = array.metadata.to_dict()
        if (grid := metadata.get("chunk_grid", {}).get("name", "regular")) != "regular":
            raise InputError(
                f"{self.name} has a {grid} chunk grid. Store it again with chunks of one size."
            )
        self.array, self.shape = array, array.shape
        self.dtype = array.dtype.newbyteorder("=") if array.dtype.kind in "biuf" else array.dtype
        self.chunk, self.shard = array.chunks, array.shards
        self.starts = regular_starts(self.shape, self.chunk)  # type: ignore[assignment]
        self.fill = array.fill_value if array.fill_value is not None else np.zeros((), self.dtype)
        self.decoder: Decoder | None = None
        self.index_decoder: Decoder | None = None
        if (self.dtype.kind in "biuf" or self.dtype == BFLOAT16) and array.ndim:
            self._find_decoders(metadata)

    def _find_decoders(self, metadata: dict[str, Any]) -> None:
        if metadata["zarr_format"] == 2:
            array, axes = self.array, tuple(range(self.array.ndim))
            order = axes if metadata["order"] == "C" else axes[::-1]
            steps = (*array.compressors, *array.filters[::-1])
            self.decoder = Decoder(self.chunk, array.dtype, order, steps)
        elif self.shard is None:
            self.decoder = Decoder.of(metadata["codecs"], self.chunk, self.dtype)
        else:
            sharding = metadata["codecs"][0]["configuration"]
            counts = tuple(a // b for a, b in zip(self.shard, self.chunk, strict=True))
            self.decoder = Decoder.of(sharding["codecs"], self.chunk, self.dtype)
            self.index_decoder = Decoder.of(sharding["index_codecs"], (*counts, 2), np.dtype("u8"))
            self.index_first = sharding["index_location"] == "start"

    def read(self, box: Box) -> np.ndarray:
        out = np.empty(extent(box), self.dtype)
        if (decoder := self.decoder) is None:
            self._read_through_zarr(box, out)
            return out
        found = list(self._locate(box))
        # Uncompressed local chunks go from the file to their place with no copy between.
        direct = self.store.folder is not None and not decoder.steps
        fetched = self.store.fetch(span for span, _ in found if span)
        spare = cache(decoder.empty)  # for chunks that cannot be decoded in place
        absent = False
        for span, part in found:
            target = out[within(part, box)]
            chunk = target if decoder.fits(target) else spare()
            raw = decoder.bytes_of(chunk) if direct else None
            data = span and (self.store.read_file(span, raw) if direct else next(fetched))
            if span is None or data is None:
                target[...] = self.fill
                absent = True
                continue
            if data is not raw:
                self._decode(decoder, span, data, chunk)
            if chunk is not target:
                _copy(chunk[self._within_chunk(part)], target)
        if absent:
            self._check_still_there()
        return out

    def _within_chunk(self, part: Box) -> Box:
        starts = (axis.start % size for axis, size in zip(part, self.chunk, strict=True))
        return tuple(slice(a, a + n) for a, n in zip(starts, extent(part), strict=True))

    def _locate(self, box: Box) -> Iterator[tuple[ByteRange | None, Box]]:
        """The part of a box in each chunk, after the chunk's bytes: None if a shard lacks it."""
        if self.shard is None:
            for position, part in pieces(box, self.starts):
                yield ByteRange(self._key(position)), part
            return
        shards = list(pieces(box, regular_starts(self.shape, self.shard)))
        keys = [self._key(position) for position, _ in shards]
        for key, index, (_, shard_part) in zip(keys, self._indexes(keys), shards, strict=True):
            for position, part in pieces(shard_part, self.starts):
                slot = tuple(p % n for p, n in zip(position, index.shape, strict=False))
                start, size = index[slot].tolist()
                yield None if start == size == _ABSENT else ByteRange(key, start, size), part

    def _indexes(self, keys: list[str]) -> Iterator[np.ndarray]:
        decoder = self.index_decoder
        assert decoder is not None
        size = 8 * math.prod(decoder.shape) + 4 * len(decoder.steps)  # steps can only be checksums
        spans = [ByteRange(key, 0 if self.index_first else -size, size) for key in keys]
        for span, data in zip(spans, self.store.fetch(spans), strict=True):
            index = decoder.empty()
            if data is None:
                index[...] = _ABSENT
            else:
                self._decode(decoder, span, data, index)
            yield index

    def _decode(self, decoder: Decoder, span: ByteRange, data: np.ndarray, out: np.ndarray) -> None:
        with self._naming_damage(span.key):
            if not data.size or data.size < (span.size or 0):
                is_empty = not data.size and span.start <= 0
                raise ValueError("it is empty" if is_empty else "it is cut short")
            decoder.decode(data, out)

    def _read_through_zarr(self, box: Box, out: np.ndarray) -> None:
        stored = self.shard or self.chunk
        for position, part in pieces(box, regular_starts(self.shape, stored)):
            with self._naming_damage(key := self._key(position)):
                # Zarr takes an empty shard for an absent one.
                first = next(self.store.fetch([ByteRange(key, 0, 1)]))
                if first is None:
                    self._check_still_there()
                elif not first.size:
                    raise ValueError("it is empty")
                out[within(part, box)] = self.array[part]

    def _key(self, position: tuple[int, ...]) -> str:
        return self.array.metadata.encode_chunk_key(position)

    @contextmanager
    def _naming_damage(self, key: str) -> Iterator[None]:
        try:
            yield
        except (MemoryError, InputError):
            raise
        except Exception as error:  # each codec has its own kinds
            from_codec = type(error) in (OSError, gzip.BadGzipFile) and len(error.args) < 2
            if is_storage_error(error) and not from_codec:
                raise
            kind = "Shard" if self.shard else "Chunk"
            raise InputError(f"{kind} {key} of {self.name} is damaged: {error}") from None

    def _check_still_there(self) -> None:
        """To a worker that cannot see the store, every chunk would look like the fill value."""
        key = "zarr.json" if self.array.metadata.zarr_format == 3 else ".zarray"
        if next(self.store.fetch([ByteRange(key)])) is None:
            raise InputError(
                f"{self.name} is not there. Every worker must be able to read it at that path."
            )

    @property
    def _shown_fill(self) -> Any:
        return as_float32(np.array([self.fill]))[0] if self.dtype == BFLOAT16 else self.fill

    def notes(self) -> list[str]:
        if not self.array.store.supports_listing or self.name.startswith("http"):
            return []
        expected = math.prod(map(len, regular_starts(self.shape, self.shard or self.chunk)))
        try:
            present = self.store.count_chunks()
        except PermissionError:  # a bucket may allow reading but not listing
            return [
                f"{self.name} may not be listed, so any chunk that is absent or forbidden reads "
                f"as its fill value, {self._shown_fill}."
            ]
        if present >= expected:
            return []
        return [
            f"{expected - present:,} of the {expected:,} {'shards' if self.shard else 'chunks'} of "
            f"{self.name} are absent, and read as its fill value, {self._shown_fill}."
        ]


def _copy(values: np.ndarray, out: np.ndarray) -> None:
    """NumPy starts a loop for each row, which is slow for short ones. So a row goes as one item."""
    if values.dtype == out.dtype and values.strides[-1] == out.strides[-1] == out.itemsize:
        row = np.dtype((np.void, out.shape[-1] * out.itemsize))
        if row.itemsize <= _SHORT_ROW_BYTES:
            values, out = values.view(row), out.view(row)
    out[...] = values


def _remote_name(array: zarr.Array) -> str:
    store: Any = array.store
    root = store.fs.unstrip_protocol(store.path) if hasattr(store, "fs") else str(store)
    return f"{root.removeprefix('zip://')}/{array.path}".rstrip("/")
