"""Stored values as float64 vectors.

The stored type is chosen at run time, so that one compiled kernel serves all of them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dkm.kernels.jit import CPU_FEATURES
from dkm.kernels.simd import I32, I64, LANES, Vector, address, call, emit_prefetch, intrinsic, splat

DTYPES = tuple(
    np.dtype(code) for code in ["f4", "f8", "f2", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]
)
_DOUBLES, _LONGS = ir.VectorType(ir.DoubleType(), LANES), ir.VectorType(I64, LANES)
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType()}
_READS_HALVES = "+f16c" in CPU_FEATURES or "+neon" in CPU_FEATURES


def _widen_half(builder: Any, bits: Any) -> Any:
    """Decode float16 with integer steps, for a CPU that has no instruction for it."""

    def constant(value: int) -> Any:
        return ir.Constant(_LONGS, [value] * LANES)

    bits = builder.zext(bits, _LONGS)
    size = builder.and_(bits, constant(0x7FFF))
    special = builder.icmp_unsigned(">=", size, constant(0x7C00))
    bias = builder.select(special, constant(2016 << 52), constant(1008 << 52))
    normal = builder.bitcast(builder.add(builder.shl(size, constant(42)), bias), _DOUBLES)
    # A subnormal has no leading 1: take away the one that `normal` assumed.
    subnormal = builder.fsub(builder.fadd(normal, normal), _DOUBLES([2.0**-14] * LANES))
    value = builder.select(builder.icmp_unsigned("<", size, constant(0x400)), subnormal, normal)
    sign = builder.shl(builder.lshr(bits, constant(15)), constant(63))
    return builder.bitcast(builder.or_(builder.bitcast(value, _LONGS), sign), _DOUBLES)


def _widen(builder: Any, dtype: np.dtype, raw: Any) -> Any:
    if dtype.kind != "f":
        return (builder.sitofp if dtype.kind == "i" else builder.uitofp)(raw, _DOUBLES)
    if dtype.itemsize == 8:
        return builder.bitcast(raw, _DOUBLES)
    if dtype.itemsize == 2 and not _READS_HALVES:
        return _widen_half(builder, raw)
    floats = builder.bitcast(raw, ir.VectorType(_FLOATS[dtype.itemsize], LANES))
    return builder.fpext(floats, _DOUBLES)


def _element(builder: Any, start: Any, dtype: np.dtype, at: Any) -> Any:
    return builder.gep(builder.bitcast(start, ir.IntType(8 * dtype.itemsize).as_pointer()), [at])


def _read(builder: Any, start: Any, dtype: np.dtype, at: Any, count: Any = None) -> Any:
    """A vector of the values from `at` on. If `count` is given, zeros follow that many."""
    raw = ir.VectorType(ir.IntType(8 * dtype.itemsize), LANES)
    pointer = builder.bitcast(_element(builder, start, dtype, at), raw.as_pointer())
    if count is None:
        return _widen(builder, dtype, builder.load(pointer, align=1))
    mask = builder.icmp_signed("<", _LONGS(list(range(LANES))), splat(builder, count, LANES))
    name = f"llvm.masked.load.v{LANES}i{raw.element.width}.p0"
    return _widen(builder, dtype, call(builder, name, raw, pointer, I32(1), mask, raw(None)))


def _for_stored_type(builder: Any, kind: Any, emit: Callable[[np.dtype], Any]) -> None:
    cases = [builder.append_basic_block() for _ in DTYPES]
    done = builder.append_basic_block()
    switch = builder.switch(kind, cases[0])
    for number, (dtype, case) in enumerate(zip(DTYPES, cases, strict=True)):
        switch.add_case(number, case)
        builder.position_at_end(case)
        emit(dtype)
        builder.branch(done)
    builder.position_at_end(done)


@intrinsic
def decode(_: Any, data: Any, kind: Any, at: Any, count: Any) -> Any:
    """Up to `count` values from `at` on, of bytes that hold `DTYPES[kind]`. Zeros follow."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, kind, at, count = values
        start = address(context, builder, data, array, I64(0))
        result = cgutils.alloca_once(builder, _DOUBLES)
        _for_stored_type(
            builder,
            kind,
            lambda each: builder.store(_read(builder, start, each, at, count), result),
        )
        return builder.load(result)

    return Vector(types.float64, LANES)(data, *[types.intp] * 3), generate


@contextmanager
def _plain_loop(builder: Any, count: Any) -> Iterator[Any]:
    """A loop that LLVM does not unroll, which for each type would multiply the time to compile."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last_block = builder.block
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    # A loop's metadata must start with itself, which keeps it apart from other loops'.
    mark = ir.MDValue(module, [hint], name=str(len(module.metadata)))
    mark.operands = (mark, hint)
    last_block.terminator.set_metadata("llvm.loop", mark)


@intrinsic
def decode_rows(_: Any, data: Any, kind: Any, d: Any, picks: Any, count: Any, out: Any) -> Any:
    """Decode the rows `picks[:count]` into `out`, and start fetching the `count` after them."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind, d, count = values[1], values[2], values[4]
        start, numbers, target = (
            address(context, builder, signature.args[i], values[i], I64(0)) for i in (0, 3, 5)
        )
        target = builder.bitcast(target, _DOUBLES.as_pointer())
        vectors = builder.sdiv(builder.add(d, I64(LANES - 1)), I64(LANES))
        whole = builder.sub(vectors, I64(1))

        def first_values(row: Any) -> list[Any]:
            places = row, builder.add(row, count)
            return [builder.mul(builder.load(builder.gep(numbers, [i])), d) for i in places]

        def copy(dtype: np.dtype, firsts: list[Any], f: Any, place: Any, left: Any = None) -> None:
            now, coming = (builder.add(first, f) for first in firsts)
            emit_prefetch(builder, _element(builder, start, dtype, coming))
            vector = _read(builder, start, dtype, now, left)
            builder.store(vector, builder.gep(target, [place]), align=1)

        def copy_wide_row(dtype: np.dtype, row: Any) -> None:
            firsts, place = first_values(row), builder.mul(row, vectors)
            with _plain_loop(builder, whole) as vector:
                copy(dtype, firsts, builder.mul(vector, I64(LANES)), builder.add(place, vector))
            last = builder.mul(whole, I64(LANES))
            copy(dtype, firsts, last, builder.add(place, whole), builder.sub(d, last))
            emit_prefetch(builder, _element(builder, start, dtype, builder.add(firsts[1], d)))

        def copy_rows(dtype: np.dtype) -> None:
            with builder.if_else(builder.icmp_signed("<=", d, I64(LANES))) as (narrow, wide):
                with narrow, _plain_loop(builder, count) as row:
                    copy(dtype, first_values(row), I64(0), row, d)
                with wide, _plain_loop(builder, count) as row:
                    copy_wide_row(dtype, row)

        _for_stored_type(builder, kind, copy_rows)

    return types.none(data, types.intp, types.intp, picks, types.intp, out), generate
