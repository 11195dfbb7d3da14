"""Decode Zarr chunks straight into their place in a block, on the calling thread.

Zarr's own pipeline copies each chunk twice and passes it through one event loop. This covers the
codecs that nearly all stores use; `Decoder.of` returns None for the rest, which Zarr then reads.
"""

from dataclasses import dataclass
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
from numcodecs.compat import ensure_contiguous_ndarray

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
        """From the codecs of a version 3 array."""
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

    @classmethod
    def of_version_2(cls, array: Any) -> "Decoder":
        axes = tuple(range(array.ndim))
        order = axes if array.metadata.order == "C" else axes[::-1]
        return cls(array.chunks, array.dtype, order, (*array.compressors, *array.filters[::-1]))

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
