"""The errors that dkm raises on purpose."""


class InputError(ValueError):
    """Bad data or settings. The message names the cause and is shown without a traceback."""
