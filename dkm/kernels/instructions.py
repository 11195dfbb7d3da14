"""The steps on int16 lattice points that are written as LLVM instructions."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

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
    intrinsic,
    shuffle,
    splat,
)

PANEL = 4  # centres multiplied with a tile at a time
WORDS = LANES // 2  # in one vector's worth of int16
NORM_CAP = 2**30 - 1  # two capped norms add up without overflow


@intrinsic
def store_shorts(_: Any, words: Any, at: Any, vector: Any) -> Any:
    """Store the low 16 bits of each lane, two to a word."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        shorts = builder.trunc(values[2], ir.VectorType(I16, LANES))
        pointer = address(context, builder, words, *values[:2])
        builder.store(shorts, builder.bitcast(pointer, shorts.type.as_pointer()), align=1)

    return types.none(words, types.intp, vector), generate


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
            builder.mul(builder.zext(builder.load(builder.gep(numbers, [I64(p)])), I64), stride)
            for p in range(PANEL)
        ]
        bases = [address(context, builder, centers, centers_value, start) for start in starts]
        totals = [[cgutils.alloca_once_value(builder, register(None)) for _ in "lh"] for _ in bases]
        with cgutils.for_range(builder, pairs) as loop:
            offset = builder.add(at, builder.mul(loop.index, I64(TILE)))
            row = address(context, builder, tile, tile_value, offset)
            row = builder.bitcast(row, register.as_pointer())
            halves = [builder.load(builder.gep(row, [I64(half)]), align=1) for half in (0, 1)]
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
