"""Paths and URLs: reaching them, and naming them without their credentials."""

import errno
import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from dkm.errors import InputError

if TYPE_CHECKING:
    from zarr.abc.store import Store

Location = str | os.PathLike[str]

_SCHEME = r"\b[A-Za-z][A-Za-z0-9+.-]+://"
# A password may hold a slash, as AWS secrets do. A port followed by a path is no password.
_USER = re.compile(rf"({_SCHEME})(?:[^\s/:@]*:(?!\d+/)\S*@|[^\s/]*@)")
_QUERY = re.compile(rf"({_SCHEME}[^\s?]*)\?[^\s'\")]*")
_SECRET_VARIABLES = (
    *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID"),
    *("AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN"),
    "AZURE_STORAGE_CLIENT_SECRET",
)
_WILD_STEP = re.compile(r"/[^/]*[*?\[][^/]*")
_INSIDE = re.compile(r"(?i)(.*[*?\]][^/]*\.(?:h5ad|nc4?|cdf|h5|hdf5?|he5|zarr|zip))(/[^*?\[]*)")
_SHORTEST_SECRET = 12  # local servers take keys such as "test", which also occur in paths

# By their schemes: the extra that each needs, and what to do in place of credentials in a URL.
_STORES = {
    ("s3", "s3a"): ("s3", "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."),
    ("gs", "gcs"): ("gcs", "Set GOOGLE_APPLICATION_CREDENTIALS, or log in with gcloud."),
    ("az", "abfs", "abfss"): (
        "azure",
        "Write az://CONTAINER/PATH, and set AZURE_STORAGE_ACCOUNT_NAME, with "
        "AZURE_STORAGE_SAS_TOKEN or AZURE_STORAGE_ACCOUNT_KEY.",
    ),
}
_SERVICE_LIBRARIES = ("aiobotocore", "aiohttp", "azure", "botocore", "gcsfs", "google", "obstore")
# By name, since these libraries are optional, and slow to import.
_CONNECTION_ERRORS = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError"),
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError", "GenericError"),
    *("ServiceRequestError", "ServiceResponseError", "ChecksumError", "ProxyError"),
}
_BAD_PATH = {
    *(errno.EACCES, errno.EEXIST, errno.EINVAL, errno.EISDIR, errno.ELOOP),
    *(errno.ENAMETOOLONG, errno.ENOENT, errno.ENOTDIR, errno.EPERM, errno.EROFS),
}
_HINTS = {"400": ". The credentials may have expired"}


class UnavailableError(OSError):
    """A disk or a service failed in a way that may pass, so the job is worth a retry."""


def is_url(location: Location) -> bool:
    text = os.fspath(location)
    return re.match(_SCHEME, text) is not None and not text.startswith("file://")


def absolute(location: Location) -> str:
    """A form that means the same on a worker with another working directory."""
    text = os.fspath(location)
    if is_url(text):
        return text.rstrip("/")
    return os.path.abspath(os.path.expanduser(text.removeprefix("file://")))  # noqa: PTH100, PTH111


def split_query(location: str) -> tuple[str, str]:
    """A URL, and its query with the question mark. A signed URL has its credentials there."""
    path, mark, query = location.partition("?") if is_url(location) else (location, "", "")
    return path, mark + query


def redact(text: Location) -> str:
    """Any text, less the user, password and query of its URLs, and the stores' keys in use."""
    text = _QUERY.sub(r"\1", _USER.sub(r"\1", os.fspath(text)))
    for variable in _SECRET_VARIABLES:
        if len(secret := os.environ.get(variable, "")) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def pattern_root(location: str) -> str | None:
    """The folder above a pattern's first wildcard, or None if the location is no pattern."""
    if is_url(location):  # where ? begins a query
        before, star, _ = location.partition("?")[0].partition("*")
        return before.rpartition("/")[0] if star else None
    steps = _WILD_STEP.finditer(location) if glob.has_magic(location) else ()
    return next(
        (location[: s.start()] for s in steps if not os.path.lexists(location[: s.end()])), None
    )


def local_matches(pattern: str) -> list[str]:
    """What a pattern matches. Wildcards in the name of a folder that exists are only text."""
    if (root := pattern_root(pattern)) is None:
        return [pattern]
    return glob.glob(glob.escape(root) + pattern[len(root) :], recursive=True)  # noqa: PTH207


def split_container(pattern: str) -> tuple[str, str]:
    """A pattern of files, and the path that goes on inside each of them."""
    found = _INSIDE.fullmatch(pattern)
    return (found[1], found[2]) if found else (pattern, "")


def overlaps(target: Location, *others: Location) -> bool:
    """Whether writing `target` would change what `others` name: files, folders or patterns."""
    paths = {_resolved(target)}
    if not is_url(target):  # a link lies in one folder, and its content in another
        folder, name = os.path.split(absolute(target))
        paths.add(f"{_resolved(folder)}/{name}")
    urls: list[str] = []
    matches: list[str] = []
    patterns = []
    for other in map(absolute, others):
        (urls if is_url(other) else matches).append(other)
        if pattern_root(other) is None:
            continue
        patterns.append(named := split_container(_resolved(other))[0])
        if not is_url(other):
            folder, name = os.path.split(named)
            matches += local_matches(named)
            patterns += [f"{glob.escape(_resolved(each))}/{name}" for each in local_matches(folder)]
    reached = {*map(_resolved, urls), *_with_links(matches)}
    return any(_nested(path, each) for path in paths for each in reached) or any(
        _matches(path, pattern) for path in paths for pattern in patterns
    )


def _resolved(location: Location) -> str:
    path = absolute(location)
    return (redact(path) if is_url(path) else os.path.realpath(path)).rstrip("/")


def _nested(one: str, other: str) -> bool:
    return f"{one}/".startswith(f"{other}/") or other.startswith(f"{one}/")


def _matches(path: str, pattern: str) -> bool:
    """Whether a pattern matches a path, or a folder above it."""
    from fsspec.utils import glob_translate

    steps = path.split("/")
    above = ("/".join(steps[: count + 1]) for count in range(len(steps)))
    pattern = re.sub(r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "*", pattern)  # ** must be a whole step
    return any(map(re.compile(glob_translate(pattern)).match, above))


def _with_links(paths: list[str]) -> set[str]:
    """Where local paths lead, and where the links below them do."""
    found: set[str] = set()
    resolved = cache(_resolved)
    while paths:
        path = paths.pop()
        if os.path.isfile(path) and not os.path.islink(path):  # noqa: PTH113, PTH114 (there may be very many)
            folder, _, name = path.rpartition("/")
            found.add(f"{resolved(folder or '/')}/{name}")
            continue
        if (path := _resolved(path)) in found:
            continue
        found.add(path)
        for folder, folders, files in os.walk(path):
            is_zarr = ".zarray" in files or "zarr.json" in files  # its chunks are too many to try
            inside = (Path(folder, name) for name in (folders if is_zarr else folders + files))
            paths += [str(each) for each in inside if each.is_symlink()]
            if is_zarr:
                folders.clear()
    return found


def open_filesystem(location: Location) -> tuple[Any, str]:
    """The fsspec filesystem of a location, and its path there."""
    import fsspec

    if not is_url(location):
        return fsspec.filesystem("file"), absolute(location)
    with _opening(location) as (url, options):
        return fsspec.url_to_fs(url, **options)


def is_folder(location: Location) -> bool:
    filesystem, path = open_filesystem(location)
    if "http" in filesystem.protocol:  # to fsspec, every URL that a server answers is a folder
        return False
    try:
        return bool(filesystem.isdir(path))
    except PermissionError:  # a bucket may allow reading but not listing
        return filesystem.info(path)["type"] == "directory"


def open_store(location: Location, *, read_only: bool = True) -> "Store":
    """The Zarr store rooted at a location. Credentials come from the library's usual chain."""
    from zarr.storage import FsspecStore, LocalStore

    if not is_url(location):
        return LocalStore(absolute(location), read_only=read_only)
    filesystem, path = open_filesystem(location)
    if "az" in filesystem.protocol:  # an asynchronous adlfs prints tracebacks when Python exits
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

        wrapped = AsyncFileSystemWrapper(filesystem, asynchronous=True)
        return FsspecStore(wrapped, read_only=read_only, path=path)
    with _opening(location) as (url, options):
        return FsspecStore.from_url(url, options, read_only=read_only)


@contextmanager
def reaching(action: str) -> Iterator[None]:
    """Sort the failures of a disk or a service into bad input, and those that are worth a retry.

    `action` opens the message: "Cannot read x.zarr". Other errors pass unchanged.
    """
    try:
        yield
    except UnavailableError:
        raise
    except Exception as error:
        if not is_storage_error(error):
            raise
        kind = UnavailableError if is_transient(error) else InputError
        # The original error may hold a signed URL.
        raise kind(redact(f"{action}: {_explain(error).rstrip('.')}.")) from None


def is_storage_error(error: BaseException) -> bool:
    return isinstance(error, OSError) or _from_service(error)


def is_absent(error: BaseException) -> bool:
    """To fsspec, a web server that is down, or that refuses a signature, has no such file too."""
    is_refused = service_answer(error)[0] in (401, 403)
    return isinstance(error, FileNotFoundError) and not is_refused and not is_transient(error)


def is_transient(error: BaseException) -> bool:
    """Whether the same request may succeed later: after a timeout, a 5xx or a full disk."""
    if not is_storage_error(error):
        return False
    error = _origin(error)
    status, code = service_answer(error)
    if status:
        return status in (408, 409, 429) or 500 <= status != 501 or code == "RequestTimeout"
    if any(kind.__name__ in _CONNECTION_ERRORS for kind in type(error).__mro__):
        return True
    # Libraries report a damaged file as an OSError with no number, or a negative one of their own.
    number = getattr(error, "errno", None) or 0
    return isinstance(error, UnavailableError) or (number > 0 and number not in _BAD_PATH)


def _from_service(error: BaseException) -> bool:
    return type(error).__module__.partition(".")[0] in _SERVICE_LIBRARIES


def _origin(error: BaseException) -> BaseException:
    """fsspec loses the cause in translation: to it, a server that is down has no such file."""
    cause = error.__cause__
    if cause is None or not is_storage_error(cause) or _from_service(error):
        return error
    return _origin(cause)


def service_answer(error: BaseException) -> tuple[int | None, str]:
    """The HTTP status behind an error, if any, and S3's code for it."""
    error = _origin(error)
    if not isinstance(response := getattr(error, "response", None), dict):
        found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
        return next((status for status in found if isinstance(status, int)), None), ""
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status, response.get("Error", {}).get("Code", "")


def _explain(error: BaseException) -> str:
    from http.client import responses

    origin: Any = _origin(error)
    status, code = service_answer(origin)
    if isinstance(origin, FileNotFoundError) or (status == 404 and code != "NoSuchBucket"):
        return f"{getattr(origin, 'filename', None) or 'it'} does not exist"
    if code.isdigit():  # the answer to a HEAD request has no body
        return f"{origin.response['Error'].get('Message')} ({code})" + _HINTS.get(code, "")
    if code:
        message = origin.response["Error"].get("Message", "").rstrip(".")
        return f"{message} ({code}, {status} {responses.get(status or 0, 'error')})"
    if status:
        return f"{str(origin.message).partition(chr(10))[0].rstrip('.')} ({status})"
    reason = None if _from_service(origin) else origin.strerror
    return reason or str(origin) or type(origin).__name__


@contextmanager
def _opening(location: Location) -> Iterator[tuple[str, dict[str, Any]]]:
    url = absolute(location)
    scheme = url.partition(":")[0]
    store, advice = next((v for schemes, v in _STORES.items() if scheme in schemes), ("", ""))
    if store and (_USER.match(url) or _QUERY.match(url)):
        raise InputError(f"{redact(url)}: such a URL cannot hold credentials or a query. {advice}")
    # Another process may write a result, so a listing must never come from a cache.
    options: dict[str, Any] = {"use_listings_cache": False}
    if store == "s3":
        options["max_concurrency"] = 1  # or s3fs asks for each object's size before it reads it
    if scheme in ("http", "https"):
        # Apart from the path, a signature also serves the files below it and beside it.
        url, query = split_query(url)
        url, store = url.rstrip("/"), "http"
        options["params"] = parse_qsl(query[1:], keep_blank_values=True)
    try:
        yield url, options
    except (ImportError, ValueError) as error:
        cause = f"Install dkm[{store}]." if store and isinstance(error, ImportError) else error
        raise InputError(redact(f"Cannot open {url}. {cause}")) from None
