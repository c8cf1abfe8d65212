"""Numba decorators for inner loops."""

from collections.abc import Callable
from typing import Any

from numba import njit

from simyard.sims.jit.kernel_cache import use_import_aware_cache

# Kernels allocate nothing, so reference counting is disabled: it would dominate their run time.
_KERNEL_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_INTERNAL_OPTIONS: dict[str, Any] = _KERNEL_OPTIONS | {"no_cpython_wrapper": True}
_INLINE_OPTIONS: dict[str, Any] = _INTERNAL_OPTIONS | {"forceinline": True}


def jit_cached[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """Compile `function` in nopython mode, and cache its machine code on disk."""
    with use_import_aware_cache():
        jitted: F = njit(**options, cache=True)(function)
    return jitted


def jit_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a cached entry point that releases the GIL and cannot allocate arrays."""
    return jit_cached(function, **_KERNEL_OPTIONS, nogil=True)


def jit_internal[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call. A Python wrapper would dominate compile time."""
    jitted: F = njit(**_INTERNAL_OPTIONS)(function)
    return jitted


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Like `jit_internal`, but inlined: a call would copy every field of its tuples of arrays."""
    jitted: F = njit(**_INLINE_OPTIONS)(function)
    return jitted
