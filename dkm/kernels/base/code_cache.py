"""Compiled kernels on disk, in a folder that unlike machines may share and may only read.

Numba's own cache will not do. It misses changes to a kernel's callees in other files, it cannot be
read unless it can be written, and processes that add to one index at the same moment can be handed
each other's code. Here each file is named after everything that its code depends on.
"""

import hashlib
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import config, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from platformdirs import user_cache_path


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def _folder(cpu: str) -> Path:
    sources = [file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
    tools = sys.implementation.cache_tag, sys.platform, numba.__version__, llvmlite.__version__
    return Path(config.CACHE_DIR or user_cache_path("dkm")) / _digest(cpu, tools, sources)


class CodeCache(NullCache):
    def __init__(self, function: Callable[..., Any], cpu: str) -> None:
        self._name, self._folder = f"{function.__module__}.{function.__name__}", _folder(cpu)

    def _file(self, signature: Any) -> Path:
        return self._folder / f"{self._name}-{_digest(*map(str, signature))}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            saved = pickle.loads(self._file(signature).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        rtsys.initialize(context)
        return CompileResult._rebuild(context, *saved)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        draft = self._folder / f"draft-{uuid.uuid4().hex}"
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(serialize.dumps(compiled._reduce()))
            draft.replace(self._file(signature))
