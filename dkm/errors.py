"""The errors that dkm raises on purpose."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad data or settings. The message names the cause and is shown without a traceback."""


class EmptyError(InputError):
    """An input with no rows. Among many files, that is no fault."""


class TooFewRowsError(InputError):
    """Fewer distinct rows than clusters. However often the job is run, it cannot end."""


class BusyError(InputError):
    """Another run is writing this output."""


class RowError(InputError):
    """A row that cannot be clustered. Workers know its number, and the client its file and ID."""

    def __init__(self, message: str, row: int) -> None:
        super().__init__(message, row)
        self.row = row

    def __str__(self) -> str:
        return str(self.args[0])


class RunError(RuntimeError):
    """A sound job failed for a known reason, such as a cluster that never started."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A question to append to a message if `word` looks like a slip for a known one."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
