"""How kernels are compiled and kept. All uses of Numba's private names are here."""

import gc
import hashlib
import os
import pickle
import pkgutil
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
from numba.core.datamodel import ArgPacker, PrimitiveModel
from numba.core.typed_passes import InlineOverloads, NopythonRewrites
from numba.core.types import BaseNamedTuple, int32, int64, unliteral
from numba.core.untyped_passes import InlineClosureLikes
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
            code, symbols, saved = pickle.loads(self._file(signature).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        context.codegen()._engine._defined_symbols |= symbols
        library = self._name, "object", (code, _no_code().as_bitcode())
        compiled = CompileResult._rebuild(context, library, *saved)
        self._share(compiled.library, signature)
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        self._share(compiled.library, signature)
        draft = self._folder / f"draft-{uuid.uuid4().hex}"
        (_, _, (code, _)), *saved = compiled._reduce()
        module = compiled.library._final_module
        defined = (*module.functions, *module.global_variables)
        symbols = {each.name for each in defined if not each.is_declaration}
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(serialize.dumps((code, symbols, saved)))
            draft.replace(self._file(signature))

    def _share(self, library: Any, signature: Any) -> None:
        """Kernels that call this one get no copy of it. It is loaded before they are."""
        library._get_module_for_linking = _no_code
        library._reload_init = {partial(_load, self._name, signature)}


def _no_code() -> Any:
    return binding.parse_assembly("")


def _load(name: str, signature: Any) -> None:
    pkgutil.resolve_name(name).compile(signature)


class _KernelCode(JITCodeLibrary):
    """Optimised once, with all that it calls. Numba would go over each function three times."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        """Each callee is linked here alone, and not also into each function on the way to it."""
        for library in self._linking_libraries:  # which grows meanwhile
            further = library._linking_libraries if isinstance(library, _CalleeCode) else ()
            self._linking_libraries += [x for x in further if x not in self._linking_libraries]
        super().finalize()

    def _optimize_final_module(self) -> None:
        manager, builder = self._codegen._module_pass_manager()
        manager.run(self._final_module, builder)


class _CalleeCode(_KernelCode):
    """Only ever linked into kernels, so it needs no machine code of its own."""

    def finalize(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        return self._codegen if not self._finalized else SimpleNamespace(set_env=lambda *_: None)


def _arguments(models: Any, given: Any) -> ArgPacker:
    """A named tuple is passed whole. Taking it apart at each call would be most of the code."""

    def lookup(kind: Any) -> Any:
        model = models[kind]
        is_named = isinstance(kind, BaseNamedTuple)
        return PrimitiveModel(models, kind, model.get_value_type()) if is_named else model

    return ArgPacker(SimpleNamespace(lookup=lookup), given)


class _Compiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        state = self.state
        state.targetctx.get_arg_packer = partial(_arguments, state.targetctx.data_model_manager)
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

    def define_pipelines(self) -> list[Any]:
        """Kernels have neither closures nor array expressions, and the search for them is slow."""
        (pipeline,) = super().define_pipelines()
        unused = InlineClosureLikes, InlineOverloads, NopythonRewrites
        pipeline.passes = [each for each in pipeline.passes if each[0] not in unused]
        return [pipeline]

    def _compile_bytecode(self) -> Any:
        if not self.state.flags.no_cpython_wrapper:
            self.state.func_id.unique_id = 0  # so that all processes know a kernel by one name
        return super()._compile_bytecode()


def _plain(kind: Any) -> Any:
    return int64 if unliteral(kind) == int32 else unliteral(kind)


def _compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Once, and not again for each constant or width of an index that is passed."""
    compiled = numba.njit(function, pipeline_class=_Compiler, **_OPTIONS | options)
    template = compiled.get_call_template
    compiled.get_call_template = lambda given, named: template(tuple(map(_plain, given)), named)
    return compiled


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, or that many kernels do. Its code is kept on disk."""
    compiled = _compiled(function)
    compiled._cache = CodeCache(function, f"{CPU_NAME} {CPU_FEATURES} {CHECKS_BOUNDS}")
    # On the main thread, LLVM would hold a signal up for seconds, or drop it in a callback.
    compiled._compile_for_args = partial(aside, compiled._compile_for_args)
    return compiled


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function of which each kernel that calls it has a copy."""
    return _compiled(function, no_cpython_wrapper=True)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a function into each place where it is called."""
    return _compiled(function, no_cpython_wrapper=True, forceinline=True)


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
