"""Shorthand for the few steps that are written as LLVM instructions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from dkm.kernels.base.jit import CHECKS_BOUNDS

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
# Kernels call an intrinsic with values, whereas its definition takes their types.
intrinsic: Any = extending.intrinsic


def shuffle(builder: Any, left: Any, right: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return shuffle(builder, first, first, [0] * lanes)


def plain_values(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """An intrinsic's arguments, with a pointer in place of each array."""
    builder.context, builder.arrays, plain = context, [], []  # for `check_access`
    for given, value in zip(signature.args, values, strict=True):
        if isinstance(given, types.Array):
            builder.arrays.append(context.make_array(given)(context, builder, value))
            value = builder.arrays[-1].data
        plain.append(value)
    return plain


def check_access(builder: Any, pointer: Any, size: Any = None) -> Any:
    """Returns a pointer, whose target or `size` bytes must lie in an array of the intrinsic."""
    if CHECKS_BOUNDS:
        if size is None:
            size = I64(builder.context.get_abi_sizeof(pointer.type.pointee))
        first, inside = builder.ptrtoint(pointer, I64), builder.icmp_signed("<=", size, I64(0))
        for array in builder.arrays:
            offset = builder.sub(first, builder.ptrtoint(array.data, I64))
            room = builder.sub(builder.mul(array.nitems, array.itemsize), size)
            ends = (
                builder.icmp_signed(">=", offset, I64(0)),
                builder.icmp_signed("<=", offset, room),
            )
            inside = builder.or_(inside, builder.and_(*ends))
        with cgutils.if_unlikely(builder, builder.not_(inside)):
            message = f"access outside an array in {builder.function.name}"
            builder.context.call_conv.return_user_exc(builder, IndexError, (message,))
    return pointer


def emit_store(builder: Any, start: Any, at: Any, value: Any) -> None:
    pointer = builder.bitcast(builder.gep(start, [at]), value.type.as_pointer())
    builder.store(value, check_access(builder, pointer), align=1)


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


def emit_load(builder: Any, start: Any, at: Any, vector: Any = None) -> Any:
    """The element at `at`, or a `vector` that starts there."""
    pointer = builder.gep(start, [at])
    if vector is not None:
        pointer = builder.bitcast(pointer, vector.as_pointer())
    return builder.load(check_access(builder, pointer), align=1)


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
