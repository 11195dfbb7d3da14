"""Paths and URLs: reaching them, and naming them without their credentials."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dkm.errors import InputError

if TYPE_CHECKING:
    from zarr.abc.store import Store

Location = str | os.PathLike[str]

_SCHEME = r"\b[A-Za-z][A-Za-z0-9+.-]+://"
# A password may hold a slash, as AWS secrets do. A port followed by a path is no password.
_USER = re.compile(rf"({_SCHEME})(?:[^\s/:@]*:(?!\d+/)\S*@|[^\s/]*@)")
_QUERY = re.compile(rf"({_SCHEME}[^\s?]*)\?[^\s'\")]*")
_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID")
_SHORTEST_SECRET = 12  # local servers take keys such as "test", which also occur in paths


def is_url(location: Location) -> bool:
    text = os.fspath(location)
    return re.match(_SCHEME, text) is not None and not text.startswith("file://")


def absolute(location: Location) -> str:
    """A form that means the same on a worker with another working directory."""
    text = os.fspath(location)
    if is_url(text):
        return text.rstrip("/")
    return os.path.abspath(Path(text.removeprefix("file://")).expanduser())  # noqa: PTH100


def redact(text: Location) -> str:
    """Any text, less the user, password and query of its URLs, and the AWS keys in use."""
    text = _QUERY.sub(r"\1", _USER.sub(r"\1", os.fspath(text)))
    for variable in _SECRET_VARIABLES:
        if len(secret := os.environ.get(variable, "")) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def overlaps(first: Location, second: Location) -> bool:
    """Whether two locations are the same, or one lies inside the other."""
    one, other = _steps(first), _steps(second)
    return one[: len(other)] == other[: len(one)]


def _steps(location: Location) -> list[str]:
    path = absolute(location)
    return (redact(path) if is_url(path) else os.path.realpath(path)).rstrip("/").split("/")


def open_filesystem(location: Location) -> tuple[Any, str]:
    """The fsspec filesystem of a location, and its path there."""
    import fsspec

    if not is_url(location):
        return fsspec.filesystem("file"), absolute(location)
    with _reaching(location) as url:
        # Another process may write a result, so a listing must never come from a cache.
        return fsspec.url_to_fs(url, use_listings_cache=False)


def open_store(location: Location, *, read_only: bool = True) -> "Store":
    """The Zarr store rooted at a location. Credentials come from the library's usual chain."""
    from zarr.storage import FsspecStore, LocalStore

    if not is_url(location):
        return LocalStore(absolute(location), read_only=read_only)
    with _reaching(location) as url:
        return FsspecStore.from_url(url, {"use_listings_cache": False}, read_only=read_only)


@contextmanager
def _reaching(location: Location) -> Iterator[str]:
    url = absolute(location)
    is_s3 = url.startswith(("s3://", "s3a://"))
    if is_s3 and (_USER.match(url) or _QUERY.match(url)):
        raise InputError(
            f"{redact(url)}: an S3 URL cannot hold credentials or a query. Set AWS_ACCESS_KEY_ID "
            "and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )
    try:
        yield url
    except (ImportError, ValueError) as error:
        advice = "Install dkm[s3]." if is_s3 else redact(str(error))
        raise InputError(f"Cannot open {redact(url)}. {advice}") from None
