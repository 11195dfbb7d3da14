"""Keep BLAS to one thread."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def serial_blas() -> AbstractContextManager:
    """BLAS rounds differently when it splits a product among threads, which also wait on ours."""
    return _thread_pools().limit(limits=1, user_api="blas")  # type: ignore[no-any-return]
