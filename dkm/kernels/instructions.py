"""The steps on int16 lattice points that are written as LLVM instructions."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dkm.kernels.decoding import Walk, fits_float32, for_stored_type, read, walk_rows
from dkm.kernels.simd import (
    I16,
    I32,
    I64,
    LANES,
    REGISTER,
    TILE,
    Vector,
    address,
    call,
    emit_math,
    emit_prefetch,
    emit_store,
    intrinsic,
    plain_loop,
    plain_values,
    shuffle,
    splat,
)

PANEL = 4  # centres multiplied with a tile at a time
WORDS = LANES // 2  # in one vector's worth of int16
NORM_CAP = 2**30 - 1  # two capped norms add up without overflow
_ARITHMETIC = {
    True: (np.dtype("f4"), ir.VectorType(ir.FloatType(), 2 * LANES)),
    False: (np.dtype("f8"), ir.VectorType(ir.DoubleType(), LANES)),
}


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

    `origin` holds float32 for the types that fit in it, and otherwise float64.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start, kind, *rest, zero, density, target = plain_values(
            context, builder, signature, values
        )

        def emit(dtype: np.dtype) -> None:
            exact, vector = _ARITHMETIC[fits_float32(dtype)]

            def write(row: Any, column: Any, point: Any) -> None:
                offsets = builder.fsub(point, read(builder, zero, exact, column, point.type))
                steps = _nearest_steps(builder, offsets, density)
                at = builder.add(builder.mul(column, I64(TILE // 2)), builder.mul(row, I64(WORDS)))
                for first in range(0, steps.type.count, LANES):
                    part = shuffle(builder, steps, steps, range(first, first + LANES))
                    emit_store(builder, target, builder.add(at, I64(first * TILE // 2)), part)

            walk_rows(builder, Walk(start, *rest), dtype, vector, write)

        for_stored_type(builder, kind, emit)

    whole = types.intp
    return types.none(
        data, whole, whole, whole, picks, whole, origin, types.float64, words
    ), generate


@intrinsic
def turn_sideways(_: Any, words: Any, at: Any) -> Any:
    """Transpose the (TILE, WORDS) words at `at`, and return each row's capped squared norm."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        register, size = ir.VectorType(I32, REGISTER), WORDS * REGISTER
        start = address(context, builder, words, *values)
        halves = builder.bitcast(start, ir.VectorType(I32, size).as_pointer())
        halves = [builder.load(builder.gep(halves, [I64(half)]), align=1) for half in (0, 1)]
        start, norms = builder.bitcast(start, register.as_pointer()), []
        for half, rows in enumerate(halves):
            norm = register(None)
            for word in range(WORDS):
                column = shuffle(builder, rows, rows, range(word, size, WORDS))
                builder.store(column, builder.gep(start, [I64(2 * word + half)]), align=1)
                name = f"llvm.uadd.sat.v{REGISTER}i32"
                norm = call(builder, name, register, norm, _pair_products(builder, column, column))
            norms.append(call(builder, f"llvm.umin.v{REGISTER}i32", register, norm, cap))
        return shuffle(builder, *norms, range(TILE))

    cap = ir.Constant(ir.VectorType(I32, REGISTER), [NORM_CAP] * REGISTER)
    return Vector(types.int32, TILE)(words, types.intp), generate


def _pair_products(builder: Any, left: Any, right: Any) -> Any:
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
    starts: Any,
    listed: Any,
    at: Any,
) -> Any:
    """For the centres `listed[at : at + PANEL]`: `starts` plus their dot products with a tile.

    Meanwhile half a tile is prefetched from `tile[fetch:]`.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words, pairs, fetch, points, stride, biases, numbers, at = plain_values(
            context, builder, signature, values
        )
        registers = builder.bitcast(words, ir.VectorType(I32, REGISTER).as_pointer())

        def element(start: Any, at: Any) -> Any:
            return builder.load(builder.gep(start, [at]), align=1)

        numbers = [
            builder.zext(element(numbers, builder.add(at, I64(place))), I64)
            for place in range(PANEL)
        ]
        bases = [builder.gep(points, [builder.mul(number, stride)]) for number in numbers]
        biases = [splat(builder, element(biases, number), REGISTER) for number in numbers]
        totals = [[cgutils.alloca_once_value(builder, bias) for _ in range(2)] for bias in biases]
        with plain_loop(builder, pairs) as pair:
            emit_prefetch(
                builder, builder.gep(words, [builder.add(fetch, builder.mul(pair, I64(REGISTER)))])
            )
            first = builder.mul(pair, I64(2))
            halves = [element(registers, builder.add(first, I64(half))) for half in range(2)]
            for base, own_totals in zip(bases, totals, strict=True):
                factor = splat(builder, element(base, pair), REGISTER)
                for half, total in zip(halves, own_totals, strict=True):
                    products = _pair_products(builder, half, factor)
                    builder.store(builder.add(builder.load(total), products), total)
        scores = [shuffle(builder, *map(builder.load, halves), range(TILE)) for halves in totals]
        return context.make_tuple(builder, signature.return_type, scores)

    returns = types.UniTuple(Vector(types.int32, TILE), PANEL)
    whole = types.intp
    return returns(tile, whole, whole, centers, whole, starts, listed, whole), generate
