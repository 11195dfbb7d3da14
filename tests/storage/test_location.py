"""Which failures of a disk or a service are bad input, and which are worth a retry."""

import errno
import gzip
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dkm.errors import InputError
from dkm.storage.location import UnavailableError, open_filesystem, reaching


@pytest.mark.parametrize(
    ("error", "kind", "cause"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), UnavailableError, "No space left"),
        (OSError(errno.EIO, "I/O error"), UnavailableError, "I/O error"),
        (TimeoutError(), UnavailableError, "TimeoutError"),
        (ConnectionResetError("reset"), UnavailableError, "reset"),
        (OSError(errno.EACCES, "Permission denied"), InputError, "Permission denied"),
        (FileNotFoundError("x"), InputError, "it does not exist"),
        (gzip.BadGzipFile("Not a gzipped file"), InputError, "Not a gzipped file"),
    ],
)
def test_failures_of_a_disk(error, kind, cause):
    with pytest.raises(kind, match=f"^Inner: {cause}"), reaching("Outer"), reaching("Inner"):
        raise error


def test_failures_of_a_web_server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(int(self.path[1:4]))

    def ask(status):
        filesystem, path = open_filesystem(f"http://127.0.0.1:{server.server_port}/{status}?s=key")
        with pytest.raises((InputError, UnavailableError)) as caught, reaching("Cannot read"):
            filesystem.info(path)
        assert "s=key" not in str(caught.value)
        return caught.type, str(caught.value)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        assert ask(404) == (InputError, "Cannot read: it does not exist.")
        assert ask(403) == (InputError, "Cannot read: Forbidden (403).")
        assert ask(503) == (UnavailableError, "Cannot read: Service Unavailable (503).")
        server.shutdown()
    assert ask(200)[0] is UnavailableError
