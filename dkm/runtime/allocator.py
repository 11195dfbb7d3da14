"""Two requests to glibc's allocator. With another C library they do nothing."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_C = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_C, "gnu_get_libc_version")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USUAL_MMAP_THRESHOLD, _LARGEST_REUSED = 128 << 10, 32 << 20


def return_free_memory() -> None:
    """glibc keeps what each thread has freed, which over many blocks adds up to several budgets."""
    if _IS_GLIBC:
        _C.malloc_trim(0)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Suspend the trim threshold that Dask gives its workers.

    Under it every block's buffers come fresh from the system, and each page of them faults.
    """
    threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_", "") if _IS_GLIBC else ""
    if threshold.isdigit():
        _set_thresholds(2 * _LARGEST_REUSED, _LARGEST_REUSED)
    try:
        yield
    finally:
        if threshold.isdigit():
            _set_thresholds(int(threshold), _USUAL_MMAP_THRESHOLD)


def _set_thresholds(trim: int, mmap: int) -> None:
    _C.mallopt(_M_TRIM_THRESHOLD, trim)
    _C.mallopt(_M_MMAP_THRESHOLD, mmap)
