"""Random numbers keyed by a stream and a row's number, so that chunking cannot change them."""

import hashlib
from typing import NamedTuple

import numpy as np

from dkm.kernels.base.jit import inline, kernel
from dkm.kernels.base.simd import item, put

GOLDEN, MIX_1, MIX_2 = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


class Numbers(NamedTuple):
    """Some rows' numbers in the whole input."""

    n: int
    first: int
    listed: np.ndarray  # empty where they count up from the first


@inline
def number_of(numbers: Numbers, i: int) -> int:
    return item(numbers.listed, i) if numbers.listed.size else numbers.first + i


@inline
def mix(value: int) -> int:
    """The SplitMix64 finaliser."""
    value = (value ^ (value >> 30 & 0x3FFFFFFFF)) * MIX_1
    value = (value ^ (value >> 27 & 0x1FFFFFFFFF)) * MIX_2
    return value ^ (value >> 31 & 0x1FFFFFFFF)


@inline
def uniform_at(stream: int, number: int) -> float:
    return ((mix(stream + number * GOLDEN) >> 12 & (1 << 52) - 1) + 0.5) * 2.0**-52


@kernel
def _uniform(stream: int, numbers: Numbers, out: np.ndarray) -> None:
    for i in range(numbers.n):
        put(out, i, uniform_at(stream, number_of(numbers, i)))


def uniform(stream: int, numbers: Numbers) -> np.ndarray:
    """A number in (0, 1) for each row, the same wherever and whenever it is asked for."""
    out = np.empty(numbers.n)
    _uniform(stream, numbers, out)
    return out


def stream(*names: object) -> int:
    """A key for `uniform`. Other names give independent numbers."""
    digest = hashlib.blake2b(" ".join(map(str, names)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
