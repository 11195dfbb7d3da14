"""Sketches: short points that are never farther apart than the points that they stand for.

With B some axes, and r(x) the length of what they leave of x,

    |x - c| ** 2 >= |B x - B c| ** 2 + (r(x) - r(c)) ** 2

for any B that lengthens nothing, so poor axes cost only time. The leading principal axes keep most
of a distance. A sketch is (B x, r(x)), clipped to a box, which also lengthens nothing, and rounded:
to int8 where the CPU multiplies that twice as fast, and otherwise to int16.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from dkm.kernels.base import simd
from dkm.kernels.base.arrays import aligned_empty, aligned_zeros, whole_tiles
from dkm.kernels.base.jit import CPU_FEATURES, kernel, routine
from dkm.kernels.base.llvm import I64, call, emit_load, intrinsic, plain_values
from dkm.kernels.base.simd import REGISTER, TILE, Vector, item, load_tile, store, tile_floats
from dkm.kernels.nearest.int16 import PANEL, add_pair_products, emit_panel, panel_scores
from dkm.kernels.nearest.quantizer import FAR, QuantizedCenters, Quantizer

HAS_INT8 = ("+avx512vnni" if REGISTER == 16 else "+avxvnni") in CPU_FEATURES and REGISTER > 4
PER_WORD = 4 if HAS_INT8 else 2
SKETCH_PANEL = 8 if REGISTER == 16 else 4  # as many as the registers hold
MOST_AXES = 512
NO_AXES = np.empty((0, 0), np.int32)
_BITS = 32 // PER_WORD
_EDGE = 127.0 if HAS_INT8 else 32_767.0
_ROW_SHIFT = 128 * HAS_INT8  # the instruction takes one side unsigned
_AXIS_STEPS = 32_767
_SHORTENING = 0.998  # of the axes. r is then over |x| / 16, so that float32 can work it out
# In the quantiser's steps: what float32 may do to r, with MOST_AXES squares of the longest point.
FLOAT32_ERROR = 20.0
_DEVIATIONS = 3.8  # from the middle of the int8 box to its edge
_SAMPLE = 4096


def _add_byte_products(builder: Any, total: Any, unsigned: Any, signed: Any) -> Any:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER}"
    return call(builder, name, total.type, total, unsigned, signed)


@intrinsic
def sketch_scores(_: Any, tile: Any, centers: Any, length: Any, biases: Any, first: Any) -> Any:
    """`emit_panel` for a tile of sketches, and the SKETCH_PANEL centres from `first` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        tile, centers, length, biases, first = plain_values(context, builder, signature, values)
        panel = [
            (builder.gep(centers, [builder.mul(j, length)]), emit_load(builder, biases, j))
            for j in (builder.add(first, I64(place)) for place in range(SKETCH_PANEL))
        ]
        add = _add_byte_products if HAS_INT8 else add_pair_products
        scores = emit_panel(builder, tile, length, panel, add)
        return context.make_tuple(builder, signature.return_type, scores)

    returns, index = types.UniTuple(Vector(types.int32, TILE), SKETCH_PANEL), types.intp
    return returns(tile, centers, index, biases, index), generate


class Principal(NamedTuple):
    axes: np.ndarray  # the leading one first
    sample: np.ndarray  # a few of the centres


def principal_axes(centers: np.ndarray) -> Principal:
    sample = centers[:: -(-len(centers) // _SAMPLE)]
    offsets = sample - sample.mean(axis=0)
    offsets = (offsets / max(np.abs(offsets).max(), 1e-300)).astype(np.float32)
    basis = np.eye(min(centers.shape[1], MOST_AXES), dtype=np.float32)
    if centers.shape[1] > MOST_AXES:  # one step of subspace iteration
        basis = np.linalg.qr(offsets.T @ (offsets @ offsets[:MOST_AXES].T))[0]
        offsets = offsets @ basis
    axes = basis @ np.linalg.eigh(offsets.T @ offsets)[1][:, ::-1]
    return Principal(axes.T, sample[:: 1 + len(sample) // 128].copy())


class Axes(NamedTuple):
    """A sketch's axes, in int16. The last few are zero: r is spread over their places."""

    words: np.ndarray
    unit: float  # a word's step, such that no point is lengthened
    plain: np.ndarray
    sample: np.ndarray


def choose_axes(principal: Principal, size: int) -> Axes:
    """For sketches of `size` values, a multiple of PANEL."""
    count, d = size - min(PANEL, 1 + size // 48), principal.axes.shape[1]
    steps = np.arange(count)
    # Mixed by a cosine transform, all values have like ranges, and none wastes bits.
    mixing = np.cos(np.pi / count * np.outer(steps + 0.5, steps)) * np.sqrt(2 / count)
    mixing[:, 0] = np.sqrt(1 / count)
    rounded = aligned_zeros(size, d + d % 2, dtype=np.int16)
    rounded[:count, :d] = (mixing @ principal.axes[:count] * (_AXIS_STEPS - 9)).round()
    whole = rounded[:count, :d].astype(float)
    # By Gershgorin's theorem, no point is lengthened more than this.
    unit = _SHORTENING / np.sqrt(np.abs(whole @ whole.T).sum(axis=1).max())
    return Axes(rounded.view(np.int32), float(unit), whole * unit, principal.sample)


class Sketcher(NamedTuple):
    """Makes sketches of quantised points. With no axes, the points stand for themselves."""

    axes: np.ndarray
    n_axes: int  # that are not zero
    unit: float
    middle: np.ndarray  # float32, of the box
    density: float  # of the sketch's steps to the quantiser's
    numbers: np.ndarray  # of the axes
    zeros: np.ndarray


def new_sketcher(axes: Axes | None, quantizer: Quantizer) -> Sketcher:
    words, unit = (axes.words, axes.unit) if axes else (NO_AXES, 1.0)
    middle, density = np.zeros(len(words), np.float32), 1.0
    if axes and HAS_INT8:
        points = (axes.sample - quantizer.origin[0, : axes.sample.shape[1]]) * quantizer.density
        points = points.clip(-_AXIS_STEPS, _AXIS_STEPS)
        along = np.einsum("ij,kj->ik", points, axes.plain)
        half_side = max(_DEVIATIONS * np.sqrt(along.var(axis=0).mean()), _EDGE)
        density, middle[:] = float(np.float32(_EDGE / half_side)), half_side  # r is not negative
        middle[: len(axes.plain)] = along.mean(axis=0)
    numbers = np.arange(len(words), dtype=np.int32)
    return Sketcher(
        words,
        len(axes.plain) if axes else 0,
        unit,
        middle,
        density,
        numbers,
        np.zeros_like(numbers),
    )


@routine
def sketch_tile(
    sketcher: Sketcher, tile: np.ndarray, unit: float, squares: Any, out: np.ndarray
) -> tuple[Any, Any]:
    """Sketch a tile whose words have this `unit` in steps, and whose squared norms are `squares`.

    Returns the sketches' squared norms, and how far rounding has moved each.
    """
    size, pairs = sketcher.axes.shape
    norms = lost = tile_floats(0.0)
    word = simd.tile_integers(0)
    for first in range(0, size, PANEL):
        products = panel_scores(
            tile, pairs, 0, sketcher.axes, pairs, sketcher.zeros, sketcher.numbers, first
        )
        for p in range(PANEL):
            value = simd.to_float32(products[p]) * (sketcher.unit * unit)
            squares -= value * value
            if first + p >= sketcher.n_axes:
                value = simd.sqrt(simd.maximum(squares, 0.0) / (size - sketcher.n_axes))
            value = (value - item(sketcher.middle, first + p)) * sketcher.density
            value = simd.minimum(simd.maximum(value, -_EDGE), _EDGE)
            steps = simd.to_int32(value + (_EDGE + 1.5)) - int(_EDGE + 1)
            rounded = simd.to_float32(steps)
            norms, lost = norms + rounded * rounded, lost + (rounded - value) * (rounded - value)
            word = word >> _BITS | (steps + _ROW_SHIFT) << (32 - _BITS)
            if p % PER_WORD == PER_WORD - 1:
                store(out, (first + p) // PER_WORD * TILE, word)
    return norms, simd.sqrt(lost) * 1.001 + 0.1


class CenterSketches(NamedTuple):
    """In a shuffled order, so that the first few are from all over, and filled up with k."""

    order: np.ndarray
    words: np.ndarray  # negated
    biases: np.ndarray
    error: float  # the most that rounding has moved one


@kernel
def _sketch_centers(
    sketcher: Sketcher,
    quantized: QuantizedCenters,
    order: np.ndarray,
    tile: np.ndarray,
    squares: np.ndarray,
    out: np.ndarray,
) -> float:
    k, error, unit = len(quantized.pulls), 0.0, 1 / (1 << quantized.zoom)
    for number in range(len(out)):
        for lane in range(TILE):
            j = min(order[number * TILE + lane], k - 1)
            squares[lane], own = 2 * unit * quantized.half_norms[j], quantized.words[j]
            for pair in range(sketcher.axes.shape[1]):
                simd.put(tile, pair * TILE + lane, item(own, pair))
        _, errors = sketch_tile(sketcher, tile, -unit, load_tile(squares, 0), out[number])
        error = max(error, simd.max_lane(errors))
    return error


def sketch_centers(sketcher: Sketcher, quantized: QuantizedCenters) -> CenterSketches:
    k, (size, pairs) = len(quantized.pulls), sketcher.axes.shape
    order = np.full(whole_tiles(k), k, np.int32)
    order[:k] = np.random.default_rng(0).permutation(k)
    if not size:
        return CenterSketches(order, sketcher.axes, sketcher.zeros, 0.0)
    tiles = aligned_empty(len(order) // TILE, size // PER_WORD * TILE, dtype=np.int32)
    room = aligned_empty(pairs * TILE, dtype=np.int32), np.empty(TILE, np.float32)
    error = _sketch_centers(sketcher, quantized, order, *room, tiles)
    words = tiles.reshape(len(tiles), -1, TILE).transpose(0, 2, 1).reshape(len(order), -1).copy()
    values: np.ndarray = words.view(np.int8 if HAS_INT8 else np.int16)
    np.subtract(values.dtype.type(-_ROW_SHIFT), values, out=values)  # which wraps round
    biases = np.einsum("ij,ij->i", values, values, dtype=np.int32) >> 1
    biases -= _ROW_SHIFT * values.sum(axis=1, dtype=np.int32)
    words[k:], biases[k:] = 0, FAR
    return CenterSketches(order, words, biases, error)
