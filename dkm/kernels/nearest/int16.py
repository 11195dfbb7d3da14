"""Instructions for int16 vectors, packed two to a word: rounding, transposing, dot products."""

from collections.abc import Callable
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


def add_pair_products(builder: Any, total: Any, left: Any, right: Any) -> Any:
    return builder.add(total, pair_products(builder, left, right))


def emit_panel(
    builder: Any,
    tile: Any,
    length: Any,
    panel: list[tuple[Any, Any]],
    add_products: Callable[..., Any] = add_pair_products,
    fetch: Any = None,
) -> list[Any]:
    """For each (words, bias) of the panel: the bias plus the words' dot products with a tile.

    The running sums stay in registers. Half a tile is prefetched from `tile[fetch:]`.
    """
    halves = builder.bitcast(tile, ir.VectorType(I32, REGISTER).as_pointer())
    sums = [
        [cgutils.alloca_once_value(builder, splat(builder, bias, REGISTER)) for _ in range(2)]
        for _, bias in panel
    ]
    with plain_loop(builder, length) as word:
        if fetch is not None:
            ahead = builder.add(fetch, builder.mul(word, I64(REGISTER)))
            emit_prefetch(builder, builder.gep(tile, [ahead]))
        first = builder.mul(word, I64(2))
        rows = [emit_load(builder, halves, builder.add(first, I64(half))) for half in range(2)]
        for (center, _), totals in zip(panel, sums, strict=True):
            factor = splat(builder, emit_load(builder, center, word), REGISTER)
            for half, total in zip(rows, totals, strict=True):
                builder.store(add_products(builder, builder.load(total), half, factor), total)
    return [joined(builder, list(map(builder.load, totals))) for totals in sums]


def _listed(builder: Any, listed: Any, at: Any, count: int) -> list[Any]:
    places = (builder.add(at, I64(place)) for place in range(count))
    return [builder.zext(emit_load(builder, listed, place), I64) for place in places]


def _less_twice_the_minima(builder: Any, total: Any, left: Any, right: Any) -> Any:
    shorts = ir.VectorType(I16, 2 * REGISTER)
    both = (builder.bitcast(each, shorts) for each in (left, right))
    minima = builder.bitcast(
        call(builder, f"llvm.smin.v{shorts.count}i16", shorts, *both), left.type
    )
    return add_pair_products(builder, total, minima, shorts([-2] * shorts.count))


def _scorer(add_products: Callable[..., Any]) -> Any:
    """`emit_panel` for the centres `listed[at : at + PANEL]`."""

    def define(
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
        returns, index = types.UniTuple(Vector(types.int32, TILE), PANEL), types.intp
        return returns(tile, index, index, centers, index, biases, listed, index), generate

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = plain_values(context, builder, signature, values)
        tile, pairs, fetch, centers, stride, biases, listed, at = arguments
        panel = [
            (builder.gep(centers, [builder.mul(j, stride)]), emit_load(builder, biases, j))
            for j in _listed(builder, listed, at, PANEL)
        ]
        scores = emit_panel(builder, tile, pairs, panel, add_products, fetch)
        return context.make_tuple(builder, signature.return_type, scores)

    return intrinsic(define)


panel_scores, manhattan_scores = _scorer(add_pair_products), _scorer(_less_twice_the_minima)


def _sum_each(builder: Any, vectors: list[Any]) -> Any:
    """One vector of the sums of LANES vectors' lanes. Each round halves every sum's terms."""
    terms = REGISTER
    while terms > 1:
        if len(vectors) > 1:
            pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
            size = 2 * vectors[0].type.count
        else:
            pairs, size = [(vectors[0], vectors[0])], vectors[0].type.count
        terms //= 2
        low = [lane for lane in range(size) if not lane & terms]
        high = [lane + terms for lane in low]
        vectors = [
            builder.add(shuffle(builder, *pair, low), shuffle(builder, *pair, high))
            for pair in pairs
        ]
    return vectors[0] if len(vectors) == 1 else joined(builder, vectors)


@intrinsic
def listed_scores(
    _: Any, words: Any, starts: Any, centers: Any, stride: Any, biases: Any, listed: Any, at: Any
) -> Any:
    """For the centres `listed[at : at + LANES]`: `biases` plus each one's dot product with a row.

    The rows begin at `words[starts[at]]` and so on, or all at `words[0]` if `starts` is None. They
    are padded with zeros to whole registers, and so much must be readable after a centre.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = plain_values(context, builder, signature, values)
        words, offsets, centers, stride, biases, listed, at = arguments
        register, numbers = ir.VectorType(I32, REGISTER), _listed(builder, listed, at, LANES)
        rows = [I64(0)] * LANES if starts == types.none else _listed(builder, offsets, at, LANES)
        totals = [cgutils.alloca_once_value(builder, register(None)) for _ in numbers]
        count = builder.udiv(builder.add(stride, I64(REGISTER - 1)), I64(REGISTER))
        with plain_loop(builder, count) as number:
            word = builder.mul(number, I64(REGISTER))
            for row, j, total in zip(rows, numbers, totals, strict=True):
                left = emit_load(builder, words, builder.add(row, word), register)
                place = builder.add(builder.mul(j, stride), word)
                right = emit_load(builder, centers, place, register)
                builder.store(add_pair_products(builder, builder.load(total), left, right), total)
        own = ir.VectorType(I32, LANES)(None)
        for place, j in enumerate(numbers):
            own = builder.insert_element(own, emit_load(builder, biases, j), I32(place))
        return builder.add(own, _sum_each(builder, list(map(builder.load, totals))))

    index = types.intp
    returns = Vector(types.int32, LANES)
    return returns(words, starts, centers, index, biases, listed, index), generate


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
