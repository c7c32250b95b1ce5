"""Decorators that compile Numba kernels at import time, for one signature, with an on-disk cache."""

import collections
import contextlib
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core import caching

from tasktap.jit.cache_key import compute_cache_key
from tasktap.schemas.errors import TasktapError

Array = np.ndarray[Any, np.dtype[Any]]
type StructElement = Any  # One element of a structured array.

# Kernels never allocate memory. Without the Numba runtime (`_nrt`), passing an array needs no atomic
# reference counting.
_NUMBA_OPTIONS = {"_nrt": False, "error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}

_is_compilation_allowed = True

INT64_TYPE = numba.int64

# Casts for use inside kernels. With an unsigned index, Numba omits the check for a negative one.
int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]
uint32: Callable[[Any], int] = np.uint32  # type: ignore[assignment]
uint64: Callable[[Any], int] = np.uint64  # type: ignore[assignment]


def make_array_type(dtype: Any) -> Any:
    """Return the Numba type of a contiguous one-dimensional array of `dtype`."""
    return numba.from_dtype(np.dtype(dtype))[::1]


def make_tuple_type(cls: type, *fields: Any) -> Any:
    """Return the Numba type of the NamedTuple class `cls`, whose fields have the Numba types `fields`."""
    return numba.types.BaseTuple.from_types(fields, cls)


def kernel[Function: Callable[..., Any]](*argument_types: Any) -> Callable[[Function], Function]:
    """Compile a function that Python calls.

    Compilation happens at import time, so that forked children inherit the code.
    """

    def compile_eagerly(function: Function) -> Function:
        previous_locators = numba.config.CACHE_LOCATOR_CLASSES
        numba.config.CACHE_LOCATOR_CLASSES = ",".join(f"{__name__}.{cls.__name__}" for cls in _CACHE_LOCATORS)
        try:
            dispatcher = numba.njit(cache=True, **_NUMBA_OPTIONS)(_attach_signature(function, argument_types))
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
            raise TasktapError(
                "cannot cache compiled code; set NUMBA_CACHE_DIR to a writable directory"
            ) from None
        finally:
            numba.config.CACHE_LOCATOR_CLASSES = previous_locators
        # Before each cache lookup, Numba imports and registers all its code generators, which costs a quarter
        # of the start-up time and 30 MB. Only compilation needs them, and it registers them itself.
        dispatcher._cache.load_overload = dispatcher._cache._load_overload
        if not _is_compilation_allowed:
            dispatcher._compiler.compile = _reject_compilation
        dispatcher.compile(argument_types)
        dispatcher.disable_compile()
        return dispatcher  # type: ignore[no-any-return]

    return compile_eagerly


def _attach_signature[Function: Callable[..., Any]](
    function: Function, argument_types: tuple[Any, ...]
) -> Function:
    """Store the signature and options on `function`, so that its cache key and its callers' include them."""
    vars(function).update(arguments=argument_types, options=tuple(_NUMBA_OPTIONS.items()))
    return function


def subroutine[Function: Callable[..., Any]](*argument_types: Any) -> Callable[[Function], Function]:
    """Compile a function that only kernels call, when the first caller is compiled.

    The callers' cached code includes it, so a start with a warm cache does not load it.
    """

    def compile_lazily(function: Function) -> Function:
        dispatcher = numba.njit(no_cpython_wrapper=True, **_NUMBA_OPTIONS)(function)
        _attach_signature(function, argument_types)
        original_get_call_template = dispatcher.get_call_template

        def get_call_template(*call_arguments: Any) -> Any:
            if not dispatcher.signatures:
                dispatcher.compile(argument_types)
                dispatcher.disable_compile()
            return original_get_call_template(*call_arguments)

        dispatcher.get_call_template = get_call_template
        return dispatcher  # type: ignore[no-any-return]

    return compile_lazily


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline a function into the kernels that call it."""
    dispatcher = numba.njit(forceinline=True, no_cpython_wrapper=True, **_NUMBA_OPTIONS)(function)
    original_get_call_template = dispatcher.get_call_template

    def get_call_template(arguments: Any, keywords: Any) -> Any:
        """Drop literal types, which would cause one compilation per constant. LLVM still folds them."""
        return original_get_call_template(tuple(map(numba.types.unliteral, arguments)), keywords)

    dispatcher.get_call_template = get_call_template
    return dispatcher  # type: ignore[no-any-return]


def import_if_cached(module: str) -> bool:
    """Import `module` and return True, or return False if one of its kernels is not in the cache."""
    global _is_compilation_allowed
    _is_compilation_allowed = False
    try:
        importlib.import_module(module)
    except _CacheMissError:
        return False
    finally:
        _is_compilation_allowed = True
    return True


def get_cache_status(module: str) -> tuple[Path, bool] | None:
    """Return the cache directory of `module`, and whether all its kernels are cached.

    Returns None if no cache directory is writable.
    """
    source_path = getattr(importlib.util.find_spec(module), "origin", "")
    for locator_class in _CACHE_LOCATORS:
        if locator := locator_class.from_function(kernel, source_path):
            return Path(locator.get_cache_path()), import_if_cached(module)
    return None


class _CacheMissError(Exception):
    """A kernel is not in the cache, and compilation is not allowed."""


def _reject_compilation(*_: Any) -> None:
    raise _CacheMissError


class _CacheKeyLocatorMixin:
    """Makes a Numba cache locator use `compute_cache_key` instead of the source file's timestamp."""

    def __init__(self, function: FunctionType, file: str) -> None:
        super().__init__(function, file)  # type: ignore[call-arg]
        self._function = function

    def get_source_stamp(self) -> str:
        return compute_cache_key(self._function)

    def get_disambiguator(self) -> str:
        """Put the cache key in the file names.

        Numba writes the index file before the code file, so with a fixed name a new index could refer to
        stale code.
        """
        return self.get_source_stamp()[:16]

    def ensure_cache_path(self) -> None:
        """Create the cache directory, and delete the files of earlier versions of this kernel."""
        super().ensure_cache_path()  # type: ignore[misc]
        module_name = Path(self._function.__code__.co_filename).stem
        paths_by_kernel = _list_cache_files(self.get_cache_path())  # type: ignore[attr-defined]
        for path in paths_by_kernel.get(f"{module_name}.{self._function.__qualname__}", ()):
            if self.get_disambiguator() not in path.name:
                with contextlib.suppress(OSError):
                    path.unlink()


@functools.cache
def _list_cache_files(cache_directory: str) -> dict[str, list[Path]]:
    """Return the files in `cache_directory` by kernel name.

    A lookup by `__qualname__` does not find kernels that are defined inside a function, which may validly
    have several cache keys.
    """
    paths_by_kernel = collections.defaultdict(list)
    for path in Path(cache_directory).glob("*.nb[ic]"):
        paths_by_kernel[path.name.partition("-")[0]].append(path)
    return paths_by_kernel


class ConfiguredDirectoryCacheLocator(_CacheKeyLocatorMixin, caching.UserProvidedCacheLocator):  # type: ignore[misc]
    pass


class SourceTreeCacheLocator(_CacheKeyLocatorMixin, caching.InTreeCacheLocator):  # type: ignore[misc]
    pass


class UserDirectoryCacheLocator(_CacheKeyLocatorMixin, caching.UserWideCacheLocator):  # type: ignore[misc]
    pass


_CACHE_LOCATORS = (ConfiguredDirectoryCacheLocator, SourceTreeCacheLocator, UserDirectoryCacheLocator)
