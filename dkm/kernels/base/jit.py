"""How kernels are compiled."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
from llvmlite import binding
from numba.core import config, event
from numba.core.codegen import get_host_cpu_features

from dkm.kernels.base.code_cache import CodeCache

CPU_NAME = config.CPU_NAME or binding.get_host_cpu_name()
CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# For tests: an access outside an array then raises IndexError, at several times the cost.
CHECKS_BOUNDS = os.environ.get("DKM_BOUNDSCHECK") == "1"

_OPTIONS: dict[str, Any] = {
    "boundscheck": CHECKS_BOUNDS,
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "forceinline": False,  # or a function would inherit it from its first caller
    "_nrt": False,  # kernels never allocate, and reference counts cost more than a short row
}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. Its code is kept on disk."""
    compiled = numba.njit(function, **_OPTIONS)
    compiled._cache = CodeCache(function, f"{CPU_NAME} {CPU_FEATURES} {CHECKS_BOUNDS}")
    return compiled


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a function into each kernel that calls it."""
    return numba.njit(function, no_cpython_wrapper=True, **(_OPTIONS | {"forceinline": True}))


class _FirstCompile(event.Listener):
    def __init__(self, callback: Callable[[], None]) -> None:
        self._pending = [callback]

    def on_start(self, _: event.Event) -> None:
        while self._pending:
            self._pending.pop()()

    def on_end(self, _: event.Event) -> None:
        pass


@contextmanager
def on_compile(callback: Callable[[], None]) -> Iterator[None]:
    """Call back once if anything has to be compiled inside the block."""
    with event.install_listener("numba:compile", _FirstCompile(callback)):
        yield
