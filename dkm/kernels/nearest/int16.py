"""Instructions for int16 vectors, packed two to a word: rounding, transposing, dot products."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dkm.kernels.base.decoding import (
    FLOAT_TYPES,
    Walk,
    for_stored_type,
    read,
    walk_rows,
    working_type,
)
from dkm.kernels.base.llvm import (
    I16,
    I32,
    I64,
    call,
    emit_load,
    emit_math,
    emit_prefetch,
    emit_store,
    intrinsic,
    joined,
    plain_loop,
    plain_values,
    shuffle,
    splat,
)
from dkm.kernels.base.simd import LANES, REGISTER, TILE, Vector

PANEL = 4  # centres multiplied with a tile at a time
WORDS = LANES // 2  # in one vector's worth of int16
NORM_CAP = 2**30 - 1  # two capped norms add up without overflow


def pair_products(builder: Any, left: Any, right: Any) -> Any:
    """For each word of one register: low * low + high * high, of its two int16 halves."""
    words = left.type
    shorts = ir.VectorType(I16, 2 * REGISTER)
    left, right = builder.bitcast(left, shorts), builder.bitcast(right, shorts)
    name = {16: "llvm.x86.avx512.pmaddw.d.512", 8: "llvm.x86.avx2.pmadd.wd"}.get(REGISTER)
    if name:
        return call(builder, name, words, left, right)
    wide = ir.VectorType(I32, 2 * REGISTER)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    even, odd = (shuffle(builder, products, products, range(i, 2 * REGISTER, 2)) for i in (0, 1))
    return builder.add(even, odd)


@intrinsic
def panel_scores(
    _: Any,
    tile: Any,
    pairs: Any,
    fetch: Any,
    centers: Any,
    stride: Any,
    biases: Any,
    listed: Any,
    at: Any,
) -> Any:
    """For the centres `listed[at : at + PANEL]`: `biases` plus their dot products with a tile.

    The 2 x PANEL running sums stay in registers. Half a tile is prefetched from `tile[fetch:]`.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = plain_values(context, builder, signature, values)
        tile, pairs, fetch, centers, stride, biases, listed, at = arguments
        halves = builder.bitcast(tile, ir.VectorType(I32, REGISTER).as_pointer())
        panel = []
        for place in range(PANEL):
            number = builder.zext(emit_load(builder, listed, builder.add(at, I64(place))), I64)
            bias = splat(builder, emit_load(builder, biases, number), REGISTER)
            totals = [cgutils.alloca_once_value(builder, bias) for _ in range(2)]
            panel.append((builder.gep(centers, [builder.mul(number, stride)]), totals))

        with plain_loop(builder, pairs) as pair:
            ahead = builder.add(fetch, builder.mul(pair, I64(REGISTER)))
            emit_prefetch(builder, builder.gep(tile, [ahead]))
            first = builder.mul(pair, I64(2))
            rows = [emit_load(builder, halves, builder.add(first, I64(half))) for half in range(2)]
            for center, totals in panel:
                factor = splat(builder, emit_load(builder, center, pair), REGISTER)
                for half, total in zip(rows, totals, strict=True):
                    products = pair_products(builder, half, factor)
                    builder.store(builder.add(builder.load(total), products), total)

        scores = [joined(builder, list(map(builder.load, totals))) for _, totals in panel]
        return context.make_tuple(builder, signature.return_type, scores)

    returns, index = types.UniTuple(Vector(types.int32, TILE), PANEL), types.intp
    return returns(tile, index, index, centers, index, biases, listed, index), generate


def _nearest_steps(builder: Any, offsets: Any, density: Any) -> Any:
    """`offsets * density` as int16. What lies beyond their range ends up on its edge."""
    vector, single = offsets.type, offsets.type.element == ir.FloatType()
    # Adding this leaves the nearest integer in the low bits.
    rounder, bits = (1.5 * 2.0**23, I32) if single else (1.5 * 2.0**52, I64)
    low, middle, high = (vector([rounder + end] * vector.count) for end in (-32767, 0, 32767))
    density = splat(builder, builder.fptrunc(density, vector.element), vector.count)
    steps = emit_math("fmuladd")(builder, offsets, density, middle)
    steps = builder.select(builder.fcmp_ordered(">", steps, low), steps, low)
    steps = builder.select(builder.fcmp_ordered("<", steps, high), steps, high)
    steps = builder.bitcast(steps, ir.VectorType(bits, vector.count))
    return builder.trunc(steps, ir.VectorType(I16, vector.count))


@intrinsic
def store_steps(_: Any, words: Any, at: Any, offsets: Any, density: Any) -> Any:
    """Store `offsets * density` as int16, two to a word, and return what they were rounded to."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, at, vector, density = plain_values(context, builder, signature, values)
        steps = _nearest_steps(builder, vector, density)
        emit_store(builder, start, at, steps)
        return builder.sitofp(steps, vector.type)

    return offsets(words, types.intp, offsets, types.float64), generate


@intrinsic
def round_rows(
    _: Any,
    data: Any,
    kind: Any,
    d: Any,
    columns: Any,
    picks: Any,
    count: Any,
    origin: Any,
    density: Any,
    words: Any,
) -> Any:
    """Round the rows of a `Walk` to `words`, which is (columns / LANES, TILE, WORDS).

    `origin` is in the rows' `working_type`.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments = plain_values(context, builder, signature, values)
        data, kind, d, columns, picks, count, origin, density, words = arguments

        def emit(dtype: np.dtype) -> None:
            working = working_type(dtype)
            vector = ir.VectorType(FLOAT_TYPES[working.itemsize], 8 * LANES // working.itemsize)

            def write(row: Any, column: Any, point: Any) -> None:
                offsets = builder.fsub(point, read(builder, origin, working, column, point.type))
                steps = _nearest_steps(builder, offsets, density)
                at = builder.add(builder.mul(column, I64(TILE // 2)), builder.mul(row, I64(WORDS)))
                for first in range(0, steps.type.count, LANES):
                    part = shuffle(builder, steps, steps, range(first, first + LANES))
                    emit_store(builder, words, builder.add(at, I64(first * TILE // 2)), part)

            walk_rows(builder, Walk(data, d, columns, picks, count), dtype, vector, write)

        for_stored_type(builder, kind, emit)

    index = types.intp
    signature = types.none(data, index, index, index, picks, index, origin, types.float64, words)
    return signature, generate


@intrinsic
def turn_sideways(_: Any, words: Any, at: Any) -> Any:
    """Transpose the (TILE, WORDS) words at `at`, and return each row's capped squared norm."""
    register, size = ir.VectorType(I32, REGISTER), WORDS * REGISTER

    def turn_half(builder: Any, rows: Any, start: Any) -> Any:
        norms = register(None)
        for word in range(WORDS):
            column = shuffle(builder, rows, rows, range(word, size, WORDS))
            emit_store(builder, start, I64(word * TILE), column)
            squares = pair_products(builder, column, column)
            norms = call(builder, f"llvm.uadd.sat.v{REGISTER}i32", register, norms, squares)
        cap = register([NORM_CAP] * REGISTER)
        return call(builder, f"llvm.umin.v{REGISTER}i32", register, norms, cap)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, at = plain_values(context, builder, signature, values)
        start = builder.gep(array, [at])
        both = builder.bitcast(start, ir.VectorType(I32, size).as_pointer())
        low, high = (emit_load(builder, both, I64(half)) for half in range(2))
        middle = builder.gep(start, [I64(REGISTER)])
        return joined(builder, [turn_half(builder, low, start), turn_half(builder, high, middle)])

    return Vector(types.int32, TILE)(words, types.intp), generate
