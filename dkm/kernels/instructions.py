"""The steps that are written as LLVM instructions: decoding values, and integer products."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dkm.kernels.simd import (
    I32,
    LANES,
    REGISTER,
    TILE,
    Vector,
    address,
    call,
    intrinsic,
    shuffle,
    splat,
)

DTYPES = tuple(
    np.dtype(code) for code in ["f4", "f8", "f2", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]
)
PANEL = 4  # centres multiplied with a tile at a time

_I16, _I64 = ir.IntType(16), ir.IntType(64)
_DOUBLES, _LONGS = ir.VectorType(ir.DoubleType(), LANES), ir.VectorType(_I64, LANES)


def _widen_half(builder: Any, bits: Any) -> Any:
    """Decode float16 with integer steps, as not every CPU has an instruction for it."""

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
    if dtype.itemsize == 2:
        return _widen_half(builder, raw)
    if dtype.itemsize == 4:
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.FloatType(), LANES)), _DOUBLES)
    return builder.bitcast(raw, _DOUBLES)


def _decoder(masked: bool) -> Any:
    """`decode(data, kind, at, count)`: values from `at` on of bytes that hold `DTYPES[kind]`.

    The type is chosen at run time, so that one compiled kernel serves all of them.
    """

    def read(builder: Any, start: Any, dtype: np.dtype, at: Any, count: Any) -> Any:
        element = ir.IntType(8 * dtype.itemsize)
        vector = ir.VectorType(element, LANES)
        first = builder.gep(builder.bitcast(start, element.as_pointer()), [at])
        pointer = builder.bitcast(first, vector.as_pointer())
        if not masked:
            return builder.load(pointer, align=1)
        mask = builder.icmp_signed("<", _LONGS(list(range(LANES))), splat(builder, count, LANES))
        name = f"llvm.masked.load.v{LANES}i{element.width}.p0"
        return call(builder, name, vector, pointer, I32(1), mask, vector(None))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, kind, at, count = values
        start = address(context, builder, signature.args[0], data, _I64(0))
        cases = [builder.append_basic_block() for _ in DTYPES]
        done = builder.append_basic_block()
        switch = builder.switch(kind, cases[0])
        with builder.goto_block(done):
            result = builder.phi(_DOUBLES)
        for number, (dtype, case) in enumerate(zip(DTYPES, cases, strict=True)):
            switch.add_case(number, case)
            builder.position_at_end(case)
            result.add_incoming(
                _widen(builder, dtype, read(builder, start, dtype, at, count)), case
            )
            builder.branch(done)
        builder.position_at_end(done)
        return result

    returns = Vector(types.float64, LANES)
    return intrinsic(lambda _, data, kind, at, count: (returns(data, *[types.intp] * 3), generate))


decode, decode_tail = _decoder(masked=False), _decoder(masked=True)


@intrinsic
def store_pairs(_: Any, words: Any, at: Any, stride: Any, vector: Any) -> Any:
    """Store the low 16 bits of each lane, two to a word, with the words `stride` apart."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        array, at, stride, longs = values
        shorts = builder.trunc(longs, ir.VectorType(_I16, LANES))
        pairs = builder.bitcast(shorts, ir.VectorType(I32, LANES // 2))
        for pair in range(LANES // 2):
            offset = builder.add(at, builder.mul(stride, _I64(pair)))
            word = builder.extract_element(pairs, I32(pair))
            builder.store(word, address(context, builder, words, array, offset))

    return types.none(words, types.intp, types.intp, vector), generate


def _pair_products(builder: Any, left: Any, right: Any) -> Any:
    """For each word of one register: low * low + high * high, of its two int16 halves."""
    words = left.type
    shorts = ir.VectorType(_I16, 2 * REGISTER)
    left, right = builder.bitcast(left, shorts), builder.bitcast(right, shorts)
    name = {16: "llvm.x86.avx512.pmaddw.d.512", 8: "llvm.x86.avx2.pmadd.wd"}.get(REGISTER)
    if name:
        return call(builder, name, words, left, right)
    wide = ir.VectorType(I32, 2 * REGISTER)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    even, odd = (shuffle(builder, products, products, range(i, 2 * REGISTER, 2)) for i in (0, 1))
    return builder.add(even, odd)


@intrinsic
def panel_products(
    _: Any, tile: Any, at: Any, pairs: Any, centers: Any, listed: Any, first: Any
) -> Any:
    """Dot products of the tile at `tile[at:]` with the centres `listed[first : first + PANEL]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        tile_value, at, pairs, centers_value, listed_value, first = values
        register = ir.VectorType(I32, REGISTER)
        stride = builder.extract_value(
            context.make_array(centers)(context, builder, centers_value).shape, 1
        )
        numbers = address(context, builder, listed, listed_value, first)
        starts = [
            builder.mul(builder.zext(builder.load(builder.gep(numbers, [_I64(p)])), _I64), stride)
            for p in range(PANEL)
        ]
        bases = [address(context, builder, centers, centers_value, start) for start in starts]
        totals = [[cgutils.alloca_once_value(builder, register(None)) for _ in "lh"] for _ in bases]
        with cgutils.for_range(builder, pairs) as loop:
            offset = builder.add(at, builder.mul(loop.index, _I64(TILE)))
            row = address(context, builder, tile, tile_value, offset)
            row = builder.bitcast(row, register.as_pointer())
            halves = [builder.load(builder.gep(row, [_I64(half)]), align=1) for half in (0, 1)]
            for base, pair_of_totals in zip(bases, totals, strict=True):
                factor = splat(builder, builder.load(builder.gep(base, [loop.index])), REGISTER)
                for half, total in zip(halves, pair_of_totals, strict=True):
                    products = _pair_products(builder, half, factor)
                    builder.store(builder.add(builder.load(total), products), total)
        joined = [
            shuffle(builder, builder.load(low), builder.load(high), range(TILE))
            for low, high in totals
        ]
        return context.make_tuple(builder, signature.return_type, joined)

    returns = types.UniTuple(Vector(types.int32, TILE), PANEL)
    return returns(tile, types.intp, types.intp, centers, listed, types.intp), generate
