"""How kernels are compiled, and where the compiled code is kept."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import config, event
from numba.core.codegen import get_host_cpu_features
from platformdirs import user_cache_path

CPU_NAME = config.CPU_NAME or binding.get_host_cpu_name()
CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "forceinline": False,  # or a function would inherit it from its first caller
    "_nrt": False,  # kernels never allocate, and reference counts cost more than a short row
}


def _cache_folder() -> str:
    """One folder for each CPU and each state of the sources.

    Numba's own index misses changes to a kernel's callees in other files, and unlike machines
    that write to it at the same moment can be handed each other's code.
    """
    digest = hashlib.sha256(f"{numba.__version__} {CPU_NAME} {CPU_FEATURES}".encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    folder = Path(config.CACHE_DIR or user_cache_path("dkm")) / digest.hexdigest()[:16]
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return str(folder) if os.access(folder, os.W_OK) else tempfile.mkdtemp(prefix="dkm-")


_CACHE_FOLDER = _cache_folder()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. Its code is cached on disk."""
    users_folder, config.CACHE_DIR = config.CACHE_DIR, _CACHE_FOLDER
    try:
        return numba.njit(function, cache=True, **_OPTIONS)
    finally:
        config.CACHE_DIR = users_folder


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
