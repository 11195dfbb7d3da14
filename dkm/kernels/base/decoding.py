"""Stored values as float64 vectors.

The stored type is chosen at run time, so that one compiled kernel serves all of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dkm.kernels.base.jit import CPU_FEATURES
from dkm.kernels.base.llvm import (
    I32,
    I64,
    call,
    check_access,
    emit_load,
    emit_prefetch,
    emit_store,
    intrinsic,
    plain_loop,
    plain_values,
    splat,
)
from dkm.kernels.base.simd import LANES, Vector

DTYPES = tuple(
    np.dtype(code) for code in ["f4", "f8", "f2", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]
)
FLOAT64 = DTYPES.index(np.dtype("f8"))
FLOAT_TYPES = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
_READS_HALVES = "+f16c" in CPU_FEATURES or "+neon" in CPU_FEATURES
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)


def working_type(dtype: np.dtype) -> np.dtype:
    """float32 if it holds every value of the type, and otherwise float64."""
    return np.promote_types(dtype, np.float32)


def _from_halves(builder: Any, bits: Any) -> Any:
    """Decode float16 to float32 with integer steps, for a CPU that has no instruction for it."""
    words, floats = (ir.VectorType(each, bits.type.count) for each in (I32, ir.FloatType()))

    def constant(value: float, vector: Any = words) -> Any:
        return vector([value] * vector.count)

    bits = builder.zext(bits, words)
    size = builder.and_(bits, constant(0x7FFF))
    special = builder.icmp_unsigned(">=", size, constant(0x7C00))
    bias = builder.select(special, constant(224 << 23), constant(112 << 23))
    normal = builder.bitcast(builder.add(builder.shl(size, constant(13)), bias), floats)
    # A subnormal has no leading 1: take away the one that `normal` assumed.
    subnormal = builder.fsub(builder.fadd(normal, normal), constant(2.0**-14, floats))
    value = builder.select(builder.icmp_unsigned("<", size, constant(0x400)), subnormal, normal)
    sign = builder.shl(builder.lshr(bits, constant(15)), constant(31))
    return builder.bitcast(builder.or_(builder.bitcast(value, words), sign), floats)


def _convert(builder: Any, dtype: np.dtype, raw: Any, vector: Any) -> Any:
    if dtype.kind != "f":
        return (builder.sitofp if dtype.kind == "i" else builder.uitofp)(raw, vector)
    if dtype.itemsize == 2 and not _READS_HALVES:
        return builder.fpext(_from_halves(builder, raw), vector)
    floats = builder.bitcast(raw, ir.VectorType(FLOAT_TYPES[dtype.itemsize], vector.count))
    return builder.fpext(floats, vector)


def _element(builder: Any, start: Any, dtype: np.dtype, at: Any) -> Any:
    return builder.gep(builder.bitcast(start, ir.IntType(8 * dtype.itemsize).as_pointer()), [at])


def read(builder: Any, start: Any, dtype: np.dtype, at: Any, vector: Any, count: Any = None) -> Any:
    """A `vector` of the values from `at` on. If `count` is given, zeros follow that many."""
    lanes = vector.count
    raw = ir.VectorType(ir.IntType(8 * dtype.itemsize), lanes)
    pointer = builder.bitcast(_element(builder, start, dtype, at), raw.as_pointer())
    if count is None:
        return _convert(builder, dtype, emit_load(builder, pointer, I64(0)), vector)
    taken = builder.select(builder.icmp_signed("<", count, I64(lanes)), count, I64(lanes))
    check_access(builder, pointer, builder.mul(taken, I64(dtype.itemsize)))
    numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
    mask = builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, I32), lanes))
    name = f"llvm.masked.load.v{lanes}i{raw.element.width}.p0"
    values = call(builder, name, raw, pointer, I32(1), mask, raw(None))
    return _convert(builder, dtype, values, vector)


def for_stored_type(builder: Any, kind: Any, emit: Callable[[np.dtype], Any]) -> None:
    cases = [builder.append_basic_block() for _ in DTYPES]
    done = builder.append_basic_block()
    switch = builder.switch(kind, cases[0])
    for number, (dtype, case) in enumerate(zip(DTYPES, cases, strict=True)):
        switch.add_case(number, case)
        builder.position_at_end(case)
        emit(dtype)
        builder.branch(done)
    builder.position_at_end(done)


class Walk(NamedTuple):
    """Some columns of the rows `picks[:count]`. The `count` rows after them are prefetched."""

    data: Any  # at the first of the columns
    d: Any  # values from one row to the next
    columns: Any
    picks: Any
    count: Any


def walk_rows(
    builder: Any, walk: Walk, dtype: np.dtype, vector: Any, use: Callable[[Any, Any, Any], None]
) -> None:
    """Emit `use(row, column, values)` for each vector. Rows of one short vector go faster."""
    short, step = ir.VectorType(vector.element, LANES), I64(vector.count)
    whole = builder.sdiv(builder.sub(walk.columns, I64(1)), step)  # vectors before the last
    last = builder.mul(whole, step)

    def start_of(place: Any) -> Any:
        number = emit_load(builder, walk.picks, place)
        return _element(builder, walk.data, dtype, builder.mul(number, walk.d))

    def walk_row(row: Any, narrow: bool) -> None:
        now, coming = start_of(row), start_of(builder.add(row, walk.count))
        if narrow:
            emit_prefetch(builder, coming)
            use(row, I64(0), read(builder, now, dtype, I64(0), short, walk.columns))
            return
        with plain_loop(builder, whole) as number:
            column = builder.mul(number, step)
            emit_prefetch(builder, builder.gep(coming, [column]))
            use(row, column, read(builder, now, dtype, column, vector))
        for column in (last, walk.columns):
            emit_prefetch(builder, builder.gep(coming, [column]))
        use(row, last, read(builder, now, dtype, last, vector, builder.sub(walk.columns, last)))

    with builder.if_else(builder.icmp_signed("<=", walk.columns, I64(LANES))) as branches:
        for branch, narrow in zip(branches, (True, False), strict=True):
            with branch, plain_loop(builder, walk.count) as row:
                walk_row(row, narrow)


@intrinsic
def decode(_: Any, data: Any, kind: Any, at: Any, count: Any) -> Any:
    """Up to `count` values from `at` on, of bytes that hold `DTYPES[kind]`. Zeros follow."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, kind, at, count = plain_values(context, builder, signature, values)
        result = cgutils.alloca_once(builder, _DOUBLES)

        def emit(dtype: np.dtype) -> None:
            builder.store(read(builder, start, dtype, at, _DOUBLES, count), result)

        for_stored_type(builder, kind, emit)
        return builder.load(result)

    return Vector(types.float64, LANES)(data, *[types.intp] * 3), generate


@intrinsic
def decode_rows(_: Any, data: Any, kind: Any, d: Any, picks: Any, count: Any, out: Any) -> Any:
    """Decode the rows `picks[:count]` into `out`, padded to whole vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start, kind, d, numbers, count, target = plain_values(context, builder, signature, values)
        width = builder.and_(builder.add(d, I64(LANES - 1)), I64(-LANES))
        walk = Walk(start, d, d, numbers, count)

        def write(row: Any, column: Any, vector: Any) -> None:
            emit_store(builder, target, builder.add(builder.mul(row, width), column), vector)

        for_stored_type(builder, kind, lambda each: walk_rows(builder, walk, each, _DOUBLES, write))

    return types.none(data, types.intp, types.intp, picks, types.intp, out), generate
