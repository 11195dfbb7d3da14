"""Dot products of int16 vectors that are packed two to a word."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dkm.kernels.base.llvm import (
    I16,
    I32,
    I64,
    call,
    emit_load,
    emit_prefetch,
    intrinsic,
    joined,
    plain_loop,
    plain_values,
    shuffle,
    splat,
)
from dkm.kernels.base.simd import REGISTER, TILE, Vector

PANEL = 4  # centres multiplied with a tile at a time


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
