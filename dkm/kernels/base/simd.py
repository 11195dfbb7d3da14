"""A vector type for Numba, with NumPy's operators. LLVM maps it to the registers of the CPU.

Floating-point work always uses `LANES` lanes and no fast-math, so every CPU gives the same bits.
Only the integer screen, whose arithmetic is exact, follows the width of the CPU.
Offsets count elements from the start of a C-contiguous array, and are checked only in tests.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from dkm.kernels.base.jit import CPU_FEATURES
from dkm.kernels.base.llvm import (
    I16,
    I32,
    I64,
    emit_load,
    emit_math,
    emit_store,
    intrinsic,
    plain_values,
    shuffle,
    splat,
)

LANES = 8
REGISTER = 16 if "+avx512bw" in CPU_FEATURES else 8 if "+avx2" in CPU_FEATURES else 4
TILE = 2 * REGISTER  # rows screened side by side
STRIP = max(LANES, REGISTER)  # centres measured side by side, each in its own float64 lane


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _as_vector(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    return splat(builder, context.cast(builder, value, given, vector.element), vector.lanes)


def _is_float(value: Any) -> bool:
    return not isinstance(value.type.element, ir.IntType)


def _lanewise(emit: Callable[..., Any], operands: tuple[Any, ...], element: Any = None) -> Any:
    """Signature and code for an operation on vectors, with scalars broadcast."""
    vector = next(operand for operand in operands if isinstance(operand, Vector))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair, vector) for pair in pairs))

    return Vector(element or vector.element, vector.lanes)(*operands), generate


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, left, right: _lanewise(emit, (left, right)))


def _arithmetic(integer: str, floating: str) -> Callable[..., Any]:
    return lambda builder, x, y: getattr(builder, floating if _is_float(x) else integer)(x, y)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, x, y: (builder.fcmp_ordered if _is_float(x) else builder.icmp_signed)(
        symbol, x, y
    )


def _choice(symbol: str) -> Callable[..., Any]:
    return lambda builder, x, y: builder.select(_comparison(symbol)(builder, x, y), x, y)


def _overload(operation: Any, emit: Callable[..., Any], element: Any = None) -> None:
    """Numba's own `overload` would compile a function for each pair of types."""

    def result(left, right):  # type: ignore[no-untyped-def]
        if isinstance(left, Vector) or isinstance(right, Vector):
            return _lanewise(emit, (left, right), element)[0].return_type
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _lanewise(emit, signature.args, element)[1](context, builder, signature, values)

    type_callable(operation)(lambda _: result)
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(operation, *operands)(generate)


for _name, _integer, _floating in [
    ("add", "add", "fadd"),
    ("sub", "sub", "fsub"),
    ("mul", "mul", "fmul"),
    ("truediv", "", "fdiv"),
    ("and", "and_", ""),
    ("or", "or_", ""),
    ("xor", "xor", ""),
    ("lshift", "shl", ""),
    ("rshift", "lshr", ""),
]:
    for _form in (f"__{_name}__", f"__i{_name}__"):
        _overload(getattr(operator, _form), _arithmetic(_integer, _floating))
for _name, _symbol in [("lt", "<"), ("le", "<="), ("gt", ">"), ("eq", "=="), ("ne", "!=")]:
    _overload(getattr(operator, _name), _comparison(_symbol), types.boolean)

shift_down = _binary(_arithmetic("ashr", ""))  # which keeps the sign, unlike >>
minimum = _binary(_choice("<"))
maximum = _binary(_choice(">"))


@_binary
def minimum_of_halves(builder: Any, x: Any, y: Any) -> Any:
    """Of int32 that each hold two int16."""
    halves = (builder.bitcast(each, ir.VectorType(I16, 2 * x.type.count)) for each in (x, y))
    return builder.bitcast(_choice("<")(builder, *halves), x.type)


sqrt = intrinsic(lambda _, x: _lanewise(emit_math("sqrt"), (x,)))
absolute = intrinsic(lambda _, x: _lanewise(emit_math("fabs"), (x,)))
fused_multiply_add = intrinsic(lambda _, x, y, z: _lanewise(emit_math("fma"), (x, y, z)))
# Fused or not, as the CPU prefers: only for results that are exact, or that are mere bounds.
multiply_add = intrinsic(lambda _, x, y, z: _lanewise(emit_math("fmuladd"), (x, y, z)))


def _conversion(instruction: str, element: Any, llvm_element: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        return getattr(builder, instruction)(x, ir.VectorType(llvm_element, x.type.count))

    return intrinsic(lambda _, x: _lanewise(emit, (x,), element))


to_float32 = _conversion("sitofp", types.float32, ir.FloatType())
to_int32 = _conversion("fptosi", types.int32, I32)
to_int16 = _conversion("trunc", types.int16, I16)
to_float64 = _conversion("fpext", types.float64, ir.DoubleType())
narrow = _conversion("fptrunc", types.float32, ir.FloatType())
bits_of = _conversion("bitcast", types.int64, I64)
from_bits = _conversion("bitcast", types.float64, ir.DoubleType())


@intrinsic
def where(_: Any, mask: Any, yes: Any, no: Any) -> Any:
    signature, choose = _lanewise(lambda builder, x, y: (x, y), (yes, no))

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.select(values[0], *choose(context, builder, signature, values[1:]))

    return signature.return_type(mask, yes, no), generate


def _reduction(combine: Callable[..., Any]) -> Any:
    """Fold the two halves of a vector together until one lane is left."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x = values[0]
        while (half := x.type.count // 2) > 0:
            low, high = (shuffle(builder, x, x, range(at, at + half)) for at in (0, half))
            x = combine(builder, low, high)
        return builder.extract_element(x, I32(0))

    return intrinsic(lambda _, vector: (vector.element(vector), generate))


sum_lanes = _reduction(_arithmetic("add", "fadd"))
min_lane = _reduction(_choice("<"))
max_lane = _reduction(_choice(">"))


def _of_one(emit: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda context, builder, signature, values: emit(builder, values[0])


@intrinsic
def lane_bits(_: Any, mask: Any) -> Any:
    """A mask as an integer: bit i is set where lane i is true."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.lanes)), I64)

    return types.int64(mask), generate


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest bit that is set. There must be one."""
    return types.int64(types.int64), _of_one(lambda builder, x: builder.cttz(x, cgutils.true_bit))


@intrinsic
def float_bits(_: Any, value: Any) -> Any:
    return types.int64(types.float64), _of_one(lambda builder, x: builder.bitcast(x, I64))


def strip_lanes(itemsize: int) -> int:
    return STRIP * 8 // itemsize


def _loader(lanes: Callable[[int], int]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        start, at = plain_values(context, builder, signature, values)
        return emit_load(builder, start, at, vector)

    def define(_: Any, array: Any, at: Any) -> Any:
        return Vector(array.dtype, lanes(array.dtype.bitwidth // 8))(array, types.intp), generate

    return intrinsic(define)


@intrinsic
def load_words(_: Any, data: Any, at: Any) -> Any:
    """The 8 * LANES bytes from `at` on, as int64."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, at = plain_values(context, builder, signature, values)
        return emit_load(builder, start, at, ir.VectorType(I64, LANES))

    return Vector(types.int64, LANES)(data, types.intp), generate


def _filler(element: Any, lanes: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return splat(builder, values[0], lanes)

    return intrinsic(lambda _, value: (Vector(element, lanes)(element), generate))


load, load_tile, load_four = _loader(lambda _: LANES), _loader(lambda _: TILE), _loader(lambda _: 4)
load_strip = _loader(strip_lanes)
floats, integers = _filler(types.float64, LANES), _filler(types.int64, LANES)
tile_floats, tile_integers = _filler(types.float32, TILE), _filler(types.int32, TILE)


@intrinsic
def strip_zeros(_: Any, array: Any) -> Any:
    """As many of the array's type as `load_strip` takes."""
    vector = Vector(array.dtype, strip_lanes(array.dtype.bitwidth // 8))
    return vector(array), lambda context, *_: context.get_constant_null(vector)


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_store(builder, *plain_values(context, builder, signature, values))

    return (
        (types.none(array, types.intp, vector), generate) if array.dtype == vector.element else None
    )


@intrinsic
def item(_: Any, array: Any, at: Any) -> Any:
    """`array.flat[at]`, without the test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_load(builder, *plain_values(context, builder, signature, values))

    return array.dtype(array, types.intp), generate


@intrinsic
def put(_: Any, array: Any, at: Any, value: Any) -> Any:
    """`array.flat[at] = value`, likewise."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_store(builder, *plain_values(context, builder, signature, values))

    return types.none(array, types.intp, array.dtype), generate


@intrinsic
def first_lane(_: Any, vector: Any) -> Any:
    return vector.element(vector), _of_one(lambda builder, x: builder.extract_element(x, I32(0)))
