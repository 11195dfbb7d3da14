"""The errors that dkm raises on purpose."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad data or settings. The message names the cause and is shown without a traceback."""


class RunError(RuntimeError):
    """A sound job failed for a known reason, such as a cluster that never started."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A question to append to a message if `word` looks like a slip for a known one."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
