"""The command line: parse, print, exit codes. Heavy libraries load only once a command runs."""

import atexit
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType

from dkm.cli.progress import Display
from dkm.cli.request import parse_request
from dkm.cli.signals import Stopped, StopSignals
from dkm.errors import InputError, RunError
from dkm.storage.location import is_storage_error, redact

DONE, FAILED, BAD_INPUT, RESUMABLE = 0, 1, 2, 75


def main(argv: Sequence[str] | None = None) -> int:
    with StopSignals() as signals:
        try:
            request = parse_request(sys.argv[1:] if argv is None else argv)
            _load("dry_run" if request.dry_run else request.command).run(request)
            sys.stdout.flush()
        except (Exception, Stopped) as error:
            signals.disarm()
            # A library may wrap the exception that a signal raised inside it.
            return _explain(signals.stop or error)
    return DONE


def _load(name: str) -> ModuleType:
    """Import a command. Looking for garbage among its libraries would be a fifth of a small job."""
    module = f"dkm.cli.{name}"
    if module not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module)
        finally:
            gc.freeze()
            gc.enable()
        atexit.register(gc.freeze)  # for those that load later
    return sys.modules[module]


def _explain(error: BaseException) -> int:
    """Say why the command ended early, and return its exit code."""
    if isinstance(error, Stopped):
        Display().say(f"dkm: stopped by {error}. Run the same command to resume.")
        return RESUMABLE
    if isinstance(error, BrokenPipeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes it again
    if isinstance(error, InputError | RunError) or is_storage_error(error):
        message = f"dkm: error: {error}"
    else:
        message = "".join(traceback.format_exception(error)).rstrip()
    print(redact(message), file=sys.stderr)
    return BAD_INPUT if isinstance(error, InputError) else FAILED
