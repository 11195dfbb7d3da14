"""Hashes of rows' values, which tell rows apart and fingerprint the data."""

import numpy as np

from dkm.kernels.base import simd
from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.random import GOLDEN, MIX_1, MIX_2, Numbers, mix, number_of
from dkm.kernels.base.rows import (
    Batch,
    Rows,
    bytes_of,
    keeps_zeros,
    load_run,
    new_batch,
    stored_value,
)
from dkm.kernels.base.simd import LANES, item, load, put

_LANE_SEEDS = np.arange(1, LANES + 1) * GOLDEN
_FIRST = np.zeros(1, np.int64)
_STRIDE = 16 * LANES  # bytes


@kernel
def _hash_dense(rows: Rows, batch: Batch, out: np.ndarray) -> None:
    for first in range(0, rows.n, batch.size):
        for i in range(load_run(rows, batch, first)):
            total, seeds = simd.integers(0), load(_LANE_SEEDS, 0)
            for f in range(0, rows.width, LANES):
                # Adding zero makes -0.0 hash as 0.0.
                state = simd.bits_of(load(batch.values, i * rows.width + f) + 0.0) ^ seeds
                state = (state ^ (state >> 32)) * MIX_1
                state = (state ^ (state >> 29)) * MIX_2
                total += state ^ (state >> 32)
                seeds += MIX_2
            put(out, first + i, simd.sum_lanes(total))


@kernel
def _hash_sparse(rows: Rows, out: np.ndarray) -> None:
    for row in range(rows.n):
        total = 0
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            value = stored_value(rows, entry)
            if value != 0.0:
                total += mix(mix(simd.float_bits(value)) + item(rows.columns, entry) * GOLDEN)
        out[row] = total


def hash_rows(rows: Rows) -> np.ndarray:
    hashes = np.empty(rows.n, np.int64)
    if keeps_zeros(rows):
        _hash_sparse(rows, hashes)
    else:
        _hash_dense(rows, new_batch(rows), hashes)
    return hashes


@kernel
def fingerprint(hashes: np.ndarray, numbers: Numbers) -> int:
    """A sum over rows, so that blocks can be added in any order."""
    total = 0
    for i in range(len(hashes)):
        total += mix(item(hashes, i) + number_of(numbers, i) * GOLDEN)
    return total


@inline
def _checksum(data: np.ndarray) -> int:
    # Each step can be undone, so a change to one word always shows.
    first = second = load(_LANE_SEEDS, 0)
    whole = len(data) & -_STRIDE
    for at in range(0, whole, _STRIDE):
        first = (first ^ (first >> 32) ^ simd.load_words(data, at)) * MIX_1
        second = (second ^ (second >> 32) ^ simd.load_words(data, at + _STRIDE // 2)) * MIX_2
    total = simd.sum_lanes((first ^ (first >> 32)) * MIX_2 + (second ^ (second >> 32)) * MIX_1)
    for at in range(whole, len(data)):
        total = mix(total + item(data, at))
    return mix(total + len(data))


@kernel
def _checksum_segments(data: np.ndarray, size: int, segments: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(segments)):
        out[i] = _checksum(data[segments[i] * size : (segments[i] + 1) * size])


def segment_checksums(array: np.ndarray, size: int, segments: np.ndarray) -> np.ndarray:
    """Of some runs of `size` bytes. The CRC-32C library would hold the GIL meanwhile."""
    out = np.empty(len(segments), np.int64)
    _checksum_segments(bytes_of(array), size, segments, out)
    return out


def checksum(*arrays: np.ndarray | None) -> int:
    total = 0
    for array in arrays:
        if array is not None:
            total = 3 * total + int(segment_checksums(array, array.nbytes, _FIRST)[0])
    return total % 2**63
