"""SIMD vectors for Numba, which by itself vectorizes only long, branch-free loops and spills their accumulators.

Compiled code can apply arithmetic, bitwise and comparison operators to vectors of float32 or uint32, and `& |` to the
masks that comparisons return. `define_load` and `define_broadcast` take a lane count. The other operations infer it
from their vector operands, and broadcast scalar ones. LLVM maps the operations to the instruction set of the host, and
never reassociates them.

Arrays must be contiguous with 32-bit items, and an `offset` is a flat index. Bounds are not checked.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

type Vector = Any
"""The annotation of a vector or a mask in compiled code."""

INT32 = ir.IntType(32)
_LLVM_ELEMENTS = {types.float32: ir.FloatType(), types.uint32: INT32, types.boolean: ir.IntType(1)}


class VectorType(types.Type):
    """The Numba type of `lane_count` values of the type `element`, which is float32, uint32 or boolean."""

    def __init__(self, element: Any, lane_count: int) -> None:
        self.element, self.lane_count = element, lane_count
        super().__init__(f"{element}x{lane_count}")

    @property
    def llvm_type(self) -> Any:
        """The type of a value in LLVM."""
        return ir.VectorType(_LLVM_ELEMENTS[self.element], self.lane_count)


register_model(VectorType)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.llvm_type))


def shuffle_lanes(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Generates a vector of the `lanes` of the concatenation of `first` and `second`."""
    indices = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indices))(indices))


def get_pointer(context: Any, builder: Any, signature: Any, arguments: Any, pointee_type: Any) -> Any:
    """Generates the address of a `pointee_type`, given `arguments` that start with (array, offset)."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]], inbounds=True), pointee_type.as_pointer())


def _broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: VectorType) -> Any:
    """Returns `value` as a vector of `vector_type` if it is a number, and unchanged otherwise."""
    if not isinstance(value_type, types.Number):
        return value
    scalar = context.cast(builder, value, value_type, vector_type.element)
    vector = builder.insert_element(vector_type.llvm_type(ir.Undefined), scalar, INT32(0))
    return shuffle_lanes(builder, vector, vector, [0] * vector_type.lane_count)


def _broadcast_operands(context: Any, builder: Any, signature: Any, operands: Any) -> list[Any]:
    """Broadcasts the numbers in `operands`, to uint32 if a vector operand has that type and otherwise to float32."""
    vector_type = _infer_vector_type(signature.args)
    return [_broadcast(context, builder, *pair, vector_type) for pair in zip(operands, signature.args, strict=True)]


def _infer_vector_type(operand_types: Sequence[Any], element: Any = None) -> Any:
    """Returns a type with the lane count of the vectors in `operand_types`, or None unless they have exactly one."""
    vectors = [operand for operand in operand_types if isinstance(operand, VectorType)]
    if len({vector.lane_count for vector in vectors}) != 1:
        return None
    has_integers = any(vector.element == types.uint32 for vector in vectors)
    return VectorType(element or (types.uint32 if has_integers else types.float32), vectors[0].lane_count)


def _define_operation(operand_count: int, emit: Callable[..., Any], element: Any = None, scalar: Any = None) -> Any:
    """Returns an intrinsic that generates `emit(builder, *operands)`.

    Its result has the type `scalar` if that is given. Otherwise it is a vector of `element`, by default the operands'.
    """

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return emit(builder, *_broadcast_operands(context, builder, signature, operands))

    def infer_type(*operand_types: Any) -> Any:
        vector_type = _infer_vector_type(operand_types, element)
        return vector_type and ((scalar or vector_type)(*operand_types), generate)

    # Numba reads the operand count from the signature of the typing function.
    typing_functions: dict[int, Callable[..., Any]] = {
        1: lambda _, a: infer_type(a),
        2: lambda _, a, b: infer_type(a, b),
        3: lambda _, a, b, c: infer_type(a, b, c),
    }
    return intrinsic(typing_functions[operand_count])


def _define_llvm_call(name: str, operand_count: int, flags: tuple[str, ...] = ()) -> Any:
    def emit(builder: Any, *operands: Any) -> Any:
        vector = operands[0].type
        function_type = ir.FunctionType(vector, [vector] * operand_count)
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{vector.count}f32")
        return builder.call(function, operands, fastmath=flags)

    return _define_operation(operand_count, emit)


def _define_conversion(instruction: Callable[..., Any], element: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        return instruction(builder, vector, VectorType(element, vector.type.count).llvm_type)

    return _define_operation(1, emit, element)


def _register_operator(python_operator: Any, emitters: dict[Any, Callable[..., Any]], result: Any = None) -> None:
    """Implements a binary operator by `emitters[element](builder, a, b)`. `result` overrides the element type."""

    def get_element(a: Any, b: Any) -> Any:
        elements = {operand.element for operand in (a, b) if isinstance(operand, VectorType)}
        return elements.pop() if len(elements) == 1 else None

    def infer_type(a: Any, b: Any) -> Any:
        element = get_element(a, b)
        return _infer_vector_type((a, b), result or element) if element in emitters else None

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        emit = emitters[get_element(*signature.args)]
        return emit(builder, *_broadcast_operands(context, builder, signature, operands))

    type_callable(python_operator)(lambda _: infer_type)
    for operand_types in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(python_operator, *operand_types)(generate)


def _register_comparison(python_operator: Any, symbol: str) -> None:
    emitters = {
        types.float32: lambda builder, a, b: builder.fcmp_ordered(symbol, a, b),
        types.uint32: lambda builder, a, b: builder.icmp_unsigned(symbol, a, b),
    }
    _register_operator(python_operator, emitters, types.boolean)


for _operator, _emitters in {
    operator.add: {types.float32: ir.IRBuilder.fadd, types.uint32: ir.IRBuilder.add},
    operator.sub: {types.float32: ir.IRBuilder.fsub, types.uint32: ir.IRBuilder.sub},
    operator.mul: {types.float32: ir.IRBuilder.fmul, types.uint32: ir.IRBuilder.mul},
    operator.truediv: {types.float32: ir.IRBuilder.fdiv},
    operator.floordiv: {types.uint32: ir.IRBuilder.udiv},
    operator.lshift: {types.uint32: ir.IRBuilder.shl},
    operator.rshift: {types.uint32: ir.IRBuilder.lshr},
    operator.xor: {types.uint32: ir.IRBuilder.xor},
    operator.and_: {types.uint32: ir.IRBuilder.and_, types.boolean: ir.IRBuilder.and_},
    operator.or_: {types.uint32: ir.IRBuilder.or_, types.boolean: ir.IRBuilder.or_},
}.items():
    _register_operator(_operator, _emitters)
for _comparison, _symbol in {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="}.items():
    _register_comparison(_comparison, _symbol)


def _select_extreme(builder: Any, a: Any, b: Any, comparison: str) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _reduce(builder: Any, vector: Any, comparison: str) -> Any:
    """Generates a butterfly reduction of `vector`, of 2^n lanes, to its minimum ("<") or maximum (">")."""
    lanes, distance = range(vector.type.count), vector.type.count // 2
    while distance:
        swapped = shuffle_lanes(builder, vector, vector, [lane ^ distance for lane in lanes])
        vector, distance = _select_extreme(builder, vector, swapped, comparison), distance // 2
    return builder.extract_element(vector, INT32(0))


def _pack_bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), ir.IntType(64))


absolute = _define_llvm_call("fabs", 1)
floor = _define_llvm_call("floor", 1)
ceil = _define_llvm_call("ceil", 1)
sqrt = _define_llvm_call("sqrt", 1)
multiply_add = _define_llvm_call("fmuladd", 3)
"""`multiply_add(a, b, c)` is a * b + c, in one instruction if the processor has it."""
to_float = _define_conversion(ir.IRBuilder.sitofp, types.float32)
to_integer = _define_conversion(ir.IRBuilder.fptosi, types.uint32)
get_bits = _define_conversion(ir.IRBuilder.bitcast, types.uint32)
where = _define_operation(3, ir.IRBuilder.select)
minimum = _define_operation(2, lambda builder, a, b: _select_extreme(builder, a, b, "<"))
"""`minimum(a, b)` is b where either is NaN, and so is `maximum(a, b)`."""
maximum = _define_operation(2, lambda builder, a, b: _select_extreme(builder, a, b, ">"))
maximum_number = _define_llvm_call("maxnum", 2, ("nnan", "nsz"))
"""`maximum` for operands that are not NaN."""
reduce_minimum = _define_operation(1, lambda builder, vector: _reduce(builder, vector, "<"), scalar=types.float32)
reduce_maximum = _define_operation(1, lambda builder, vector: _reduce(builder, vector, ">"), scalar=types.float32)
pack_bits = _define_operation(1, _pack_bits, scalar=types.int64)
"""`pack_bits(mask)` is an integer whose bit i is lane i of `mask`."""


def define_broadcast(lane_count: int) -> Any:
    """Returns the intrinsic `broadcast(scalar)`, which repeats `scalar` in `lane_count` float32 lanes."""
    vector_type = VectorType(types.float32, lane_count)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _broadcast(context, builder, arguments[0], signature.args[0], vector_type)

    return intrinsic(lambda _, scalar: (vector_type(scalar), generate))


def _generate_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    value_type = context.get_value_type(signature.return_type)
    return builder.load(get_pointer(context, builder, signature, arguments, value_type), align=4)


def define_load(lane_count: int) -> Any:
    """Returns the intrinsic `load(array, offset)`, which reads `lane_count` items as float32, without conversion."""
    vector_type = VectorType(types.float32, lane_count)
    return intrinsic(lambda _, array, offset: (vector_type(array, types.intp), _generate_load))


@intrinsic
def load_scalar(_: Any, array: Any, offset: Any) -> Any:
    """Returns one float32. Unlike indexing, it generates no test for a negative `offset`."""
    return types.float32(array, types.intp), _generate_load


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Writes the bits of `vector` to the items of `array` that start at `offset`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], get_pointer(context, builder, signature, arguments, vector.llvm_type), align=4)

    return types.void(array, types.intp, vector), generate
