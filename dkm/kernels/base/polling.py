"""`poll` for kernels. It costs one load, until a timer says that this thread should call Python.

There the main thread runs its signal handlers, and any thread learns that it was cancelled. The
exception leaves through the kernel, whose outputs are then unfinished.
"""

import _thread
import os
import time
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, event

from dkm import polling
from dkm.kernels.base.llvm import I32, I64, call, intrinsic

_PAUSE_SECONDS = 0.15
# Compiled code has no thread-local variables, so a thread's flag is picked by where its stack lies.
_STACK_BITS, _FLAGS = 20, 2**16
_due = np.ones(_FLAGS, np.uint8)


def _raise_flag(flag: int) -> None:
    time.sleep(_PAUSE_SECONDS)
    _due[flag] = 1


def _call_python(flag: int, row: int) -> None:
    """If it raises, the flag is left up: no timer may be under way to raise it again."""
    polling.poll(row)
    try:
        _due[flag] = 0
        _thread.start_new_thread(_raise_flag, (flag,))  # `threading` would wait for it to start
    except RuntimeError:  # no thread can be had, as while Python exits
        pass
    except BaseException:
        _due[flag] = 1
        raise


class _BetweenPasses(event.Listener):
    """Compiling takes long too."""

    def on_start(self, _: event.Event) -> None:
        polling.poll()

    def on_end(self, _: event.Event) -> None:
        pass


event.register("numba:run_pass", _BetweenPasses())
# By name, since compiled code is kept for other processes.
binding.add_symbol("dkm_due", _due.ctypes.data)
binding.add_symbol("dkm_call_python", id(_call_python))
os.register_at_fork(after_in_child=lambda: _due.fill(1))


def _symbol(builder: Any, name: str) -> Any:
    module = builder.module
    return module.globals.get(name) or ir.GlobalVariable(module, ir.IntType(8), name)


def _emit_poll(context: Any, builder: Any, signature: Any, values: Any) -> None:
    stack = builder.ptrtoint(call(builder, "llvm.stacksave.p0", cgutils.voidptr_t), I64)
    flag = builder.and_(builder.lshr(stack, I64(_STACK_BITS)), I64(_FLAGS - 1))
    due = builder.load_atomic(builder.gep(_symbol(builder, "dkm_due"), [flag]), "monotonic", 1)
    with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, due)):
        python = context.get_python_api(builder)
        state = call(builder, "PyGILState_Ensure", I32)
        kind = ir.FunctionType(python.pyobj, [python.pyobj, python.cstring], var_arg=True)
        function = cgutils.get_or_insert_function(builder.module, kind, "PyObject_CallFunction")
        two_integers = context.insert_const_string(builder.module, "LL")
        callee = _symbol(builder, "dkm_call_python")
        result = builder.call(function, [callee, two_integers, flag, values[0]])
        python.decref(result)
        call(builder, "PyGILState_Release", ir.VoidType(), state)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            context.call_conv.return_exc(builder)


@intrinsic
def poll(_: Any, row: Any) -> Any:
    return types.none(types.int64), _emit_poll
