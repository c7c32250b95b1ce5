"""LLVM operations that Numba does not expose. Only kernels can call them."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = _intrinsic

# Arguments of `llvm.prefetch`.
_PREFETCH_MAX_LOCALITY = 3
_PREFETCH_DATA = 1


def _emit_element_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of `array[index]`, where `array` and `index` are the first two `arguments`."""
    values = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(values.data, [arguments[1]])


@intrinsic
def load_acquire(_: Any, values: Any, index: Any) -> Any:
    """Load the int64 `values[index]` atomically, with acquire ordering."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(
            _emit_element_pointer(context, builder, signature, arguments), "acquire", 8
        )

    return types.int64(values, types.int64), generate_code


@intrinsic
def store_release(_: Any, values: Any, index: Any, value: Any) -> Any:
    """Store the int64 `value` in `values[index]` atomically, with release ordering."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store_atomic(
            arguments[2], _emit_element_pointer(context, builder, signature, arguments), "release", 8
        )
        return context.get_dummy_value()

    return types.none(values, types.int64, types.int64), generate_code


@intrinsic
def load_word(_: Any, text: Any, index: Any) -> Any:
    """Load the int64 at byte offset `index` of the byte array `text`. The offset need not be aligned."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_element_pointer(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return types.int64(text, types.int64), generate_code


@intrinsic
def store_word(_: Any, text: Any, index: Any, word: Any) -> Any:
    """Store the int64 `word` at byte offset `index` of the byte array `text`.

    The offset need not be aligned.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_element_pointer(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)
        return context.get_dummy_value()

    return types.none(text, types.int64, types.int64), generate_code


@intrinsic
def move_bytes(_: Any, target: Any, offset: Any, source: Any) -> Any:
    """Copy `source` to `target[offset:]`. The ranges may overlap, and bounds are not checked."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source_array = context.make_array(signature.args[2])(context, builder, arguments[2])
        address = _emit_element_pointer(context, builder, signature, arguments)
        cgutils.raw_memmove(builder, address, source_array.data, source_array.nitems, 1)
        return context.get_dummy_value()

    return types.none(target, types.int64, source), generate_code


@intrinsic
def unlikely(_: Any, condition: Any) -> Any:
    """Return `condition`, with a hint that it is rarely true, so that LLVM optimizes the other branch."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bit_type = ir.IntType(1)
        function = builder.module.declare_intrinsic(
            "llvm.expect", [bit_type], ir.FunctionType(bit_type, [bit_type, bit_type])
        )
        return builder.call(function, [arguments[0], bit_type(0)])

    return types.boolean(types.boolean), generate_code


def _make_prefetch_intrinsic(*, for_write: bool) -> Callable[..., Any]:
    """Return an intrinsic that prefetches the cache line of `values[index]`. `index` may be out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte_pointer_type = ir.IntType(8).as_pointer()
        int32_type = ir.IntType(32)
        function_type = ir.FunctionType(
            ir.VoidType(), [byte_pointer_type, int32_type, int32_type, int32_type]
        )
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer_type], function_type)
        address = builder.bitcast(
            _emit_element_pointer(context, builder, signature, arguments), byte_pointer_type
        )
        hints = [int32_type(int(for_write)), int32_type(_PREFETCH_MAX_LOCALITY), int32_type(_PREFETCH_DATA)]
        builder.call(function, [address, *hints])
        return context.get_dummy_value()

    def prefetch(_: Any, values: Any, index: Any) -> Any:
        return types.none(values, types.int64), generate_code

    return intrinsic(prefetch)


prefetch = _make_prefetch_intrinsic(for_write=False)
prefetch_for_write = _make_prefetch_intrinsic(for_write=True)
