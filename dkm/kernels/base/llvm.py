"""Shorthand for the few steps that are written as LLVM instructions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
# Kernels call an intrinsic with values, whereas its definition takes their types.
intrinsic: Any = extending.intrinsic


def shuffle(builder: Any, left: Any, right: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return shuffle(builder, first, first, [0] * lanes)


def address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def plain_values(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """An intrinsic's arguments, with a pointer in place of each array."""
    return [
        address(context, builder, given, value, I64(0)) if isinstance(given, types.Array) else value
        for given, value in zip(signature.args, values, strict=True)
    ]


def emit_store(builder: Any, start: Any, at: Any, vector: Any) -> None:
    pointer = builder.bitcast(builder.gep(start, [at]), vector.type.as_pointer())
    builder.store(vector, pointer, align=1)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        pointer,
        I32(0),
        I32(3),
        I32(1),
    )


@contextmanager
def plain_loop(builder: Any, count: Any) -> Iterator[Any]:
    """A loop that LLVM does not unroll, which would slow short runs and the compile."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last_block = builder.block
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    mark = ir.MDValue(module, [hint], name=str(len(module.metadata)))
    mark.operands = (mark, hint)  # a loop's metadata must start with itself
    last_block.terminator.set_metadata("llvm.loop", mark)


def joined(builder: Any, halves: Sequence[Any]) -> Any:
    return shuffle(builder, halves[0], halves[1], range(2 * halves[0].type.count))


def emit_load(builder: Any, start: Any, at: Any) -> Any:
    return builder.load(builder.gep(start, [at]), align=1)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_math(name: str) -> Callable[..., Any]:
    """LLVM's function of that name, on vectors of floats."""

    def emit(builder: Any, *values: Any) -> Any:
        vector = values[0].type
        suffix = f"v{vector.count}{vector.element.intrinsic_name}"
        return call(builder, f"llvm.{name}.{suffix}", vector, *values)

    return emit
