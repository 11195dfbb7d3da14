"""The command line: parse, print, exit codes. Heavy libraries load only once a command runs."""

import importlib
import os
import sys
import traceback
from collections.abc import Sequence

from dkm.cli.request import parse_request
from dkm.cli.signals import Stopped, StopSignals
from dkm.errors import InputError, RunError

DONE, FAILED, BAD_INPUT, RESUMABLE = 0, 1, 2, 75


def main(argv: Sequence[str] | None = None) -> int:
    with StopSignals() as signals:
        try:
            request = parse_request(sys.argv[1:] if argv is None else argv)
            importlib.import_module(f"dkm.cli.{request.command}").run(request)
            sys.stdout.flush()
        except (Exception, Stopped) as error:
            signals.disarm()
            # A library may wrap the exception that a signal raised inside it.
            code, message = _explain(signals.stop or error)
        else:
            return DONE
        print(message, file=sys.stderr)
        return code


def _explain(error: BaseException) -> tuple[int, str]:
    from dkm.storage.location import redact

    if isinstance(error, Stopped):
        return RESUMABLE, f"dkm: stopped by {error}. Run the same command to resume."
    if isinstance(error, BrokenPipeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes it again
    if isinstance(error, InputError):
        return BAD_INPUT, redact(f"dkm: error: {error}")
    if isinstance(error, RunError | OSError):
        return FAILED, redact(f"dkm: error: {error}")
    return FAILED, redact("".join(traceback.format_exception(error)).rstrip())
