"""How kernels are compiled and kept. All uses of Numba's private names are here."""

import gc
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llvmlite
import numba
from llvmlite import binding
from numba.core import config, event, serialize
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler, CompileResult
from numba.core.runtime import rtsys
from numba.core.types import unliteral
from platformdirs import user_cache_path

from dkm.polling import aside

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


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def _folder(cpu: str) -> Path:
    sources = [file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
    tools = sys.implementation.cache_tag, sys.platform, numba.__version__, llvmlite.__version__
    return Path(config.CACHE_DIR or user_cache_path("dkm")) / _digest(cpu, tools, sources)


class CodeCache(NullCache):
    """Compiled kernels on disk, in a folder that unlike machines may share and may only read.

    Numba's own cache misses changes to a kernel's callees in other files, cannot be read unless it
    can be written, and can hand two processes that write at once each other's code. Here each file
    is named after everything that its code depends on.
    """

    def __init__(self, function: Callable[..., Any], cpu: str) -> None:
        self._name, self._folder = f"{function.__module__}.{function.__name__}", _folder(cpu)

    def _file(self, signature: Any) -> Path:
        return self._folder / f"{self._name}-{_digest(*map(str, signature))}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            code, symbols, bitcode, saved = pickle.loads(self._file(signature).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        rtsys.initialize(context)
        # Reading the bitcode is most of a load, and only a new kernel that calls this one needs it.
        context.codegen()._engine._defined_symbols |= symbols
        no_bitcode = binding.parse_assembly("").as_bitcode()
        compiled = CompileResult._rebuild(
            context, (self._name, "object", (code, no_bitcode)), *saved
        )
        compiled.library._get_module_for_linking = cache(partial(binding.parse_bitcode, bitcode))
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        draft = self._folder / f"draft-{uuid.uuid4().hex}"
        (_, _, (code, bitcode)), *saved = compiled._reduce()
        module = compiled.library._final_module
        defined = (*module.functions, *module.global_variables)
        symbols = {each.name for each in defined if not each.is_declaration}
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(serialize.dumps((code, symbols, bitcode, saved)))
            draft.replace(self._file(signature))


class _KernelCode(JITCodeLibrary):
    """Optimised once, with all that it calls. Numba would go over each function three times."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        manager, builder = self._codegen._module_pass_manager()
        manager.run(self._final_module, builder)


class _CalleeCode(_KernelCode):
    """Only ever linked into kernels, so it needs no machine code of its own."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        return self._codegen if not self._finalized else SimpleNamespace(set_env=lambda *_: None)


class _Compiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        state = self.state
        kind = _CalleeCode if state.flags.no_cpython_wrapper else _KernelCode
        state.library = kind(state.targetctx.codegen(), function.__qualname__)
        state.library.enable_object_caching()
        collects = gc.isenabled()
        gc.disable()  # it would take a tenth of the time, and find little
        try:
            return super().compile_extra(function)
        finally:
            if collects:
                gc.enable()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. Its code is kept on disk."""
    compiled = numba.njit(function, pipeline_class=_Compiler, **_OPTIONS)
    compiled._cache = CodeCache(function, f"{CPU_NAME} {CPU_FEATURES} {CHECKS_BOUNDS}")
    # On the main thread, LLVM would hold a signal up for seconds, or drop it in a callback.
    compiled._compile_for_args = partial(aside, compiled._compile_for_args)
    return compiled


def routine(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that only kernels call: once, and not again for each constant passed."""
    options = _OPTIONS | options
    compiled = numba.njit(function, pipeline_class=_Compiler, no_cpython_wrapper=True, **options)
    template = compiled.get_call_template
    compiled.get_call_template = lambda given, named: template(tuple(map(unliteral, given)), named)
    return compiled


def inline(function: Callable[..., Any]) -> Any:
    """Compile a function into each kernel that calls it."""
    return routine(function, forceinline=True)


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
