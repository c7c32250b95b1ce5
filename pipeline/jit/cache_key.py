"""Cache keys for compiled kernels: a digest of all tasktap code and data that a kernel depends on.

Numba invalidates its cache only when the kernel's own file changes, but it compiles in the value of every
global that the kernel reads. Kernels import layouts, limits and helpers from other files, so the cache key
follows the same global names that the compiler resolves.
"""

import enum
import functools
import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np


@functools.cache
def compute_cache_key(function: FunctionType) -> str:
    """Return a digest of the code, defaults, attributes, closure and referenced globals of `function`."""
    names = sorted(set(_iterate_referenced_names(function.__code__)))
    referenced_globals = {name: function.__globals__[name] for name in names if name in function.__globals__}
    closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = [
        function.__code__,
        function.__defaults__,
        *function.__dict__.items(),
        *closure_values,
        *referenced_globals.items(),
    ]
    return hashlib.blake2b("\n".join(_serialize_value(part, names) for part in parts).encode()).hexdigest()


def _iterate_referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_referenced_names(constant)


def _serialize_value(value: Any, names: list[str]) -> str:
    """Return a text for `value` that is the same in every process.

    If `value` is a tasktap module, only its attributes in `names` are included.
    """
    match value:
        case None | int() | float() | str() | bytes() | np.generic() | np.dtype():
            return repr(value)
        case tuple():
            return f"{type(value).__name__}({','.join(_serialize_value(item, names) for item in value)})"
        case dict():
            return _serialize_value(tuple(value.items()), names)
        case frozenset():
            return repr(sorted(_serialize_value(item, names) for item in value))
        case np.ndarray():
            return f"{value.dtype!r}{value.shape}{hashlib.blake2b(value.tobytes()).hexdigest()}"
        case numba.types.BaseTuple():  # Its repr omits the field names.
            return f"{value!r}{getattr(value, 'fields', '')}{_serialize_value(tuple(value.types), names)}"
        case numba.types.Type():
            return repr(value)
        case CodeType():
            return _serialize_value(
                (value.co_code, value.co_argcount, value.co_names, value.co_consts), names
            )
        case enum.EnumType():
            return repr(list(value.__members__.items()))
        case type() if hasattr(value, "_fields"):
            return f"{value.__name__}{value._fields}"
        case numba.core.dispatcher.Dispatcher():
            return repr(sorted(value.targetoptions.items())) + compute_cache_key(value.py_func)
        case numba.core.extending._Intrinsic():
            return compute_cache_key(value._defn)
        case ModuleType() if _is_tasktap_module(value.__name__):
            return _serialize_value(
                tuple((name, vars(value)[name]) for name in names if name in vars(value)), names
            )
        case FunctionType() if _is_tasktap_module(value.__module__):
            return compute_cache_key(value)
        case ModuleType() | FunctionType() | type() if not _is_tasktap_module(
            getattr(value, "__module__", "")
        ):
            return value.__name__
    raise TypeError(f"cannot compute a cache key for a global of type {type(value).__name__}")


def _is_tasktap_module(module_name: str) -> bool:
    return module_name.partition(".")[0] == "tasktap"
