"""One run at a time on an output. A killed run must never block the next one."""

import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid

import psutil

from dkm.errors import InputError, RunError
from dkm.storage.location import service_answer
from dkm.storage.paths import StoragePath

RENEW_SECONDS = 2.0
EXPIRE_SECONDS = 30.0
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP}


def lock_for(file: StoragePath) -> "FileLock | Lease":
    """Either has `acquire`, which fails if a live job holds it, `confirm` and `release`."""
    return FileLock(file) if file.local else Lease(file)


class FileLock:
    """The operating system's lock, which ends with its process. A lease, where there is none."""

    def __init__(self, file: StoragePath) -> None:
        self._file = file
        self._lease: Lease | None = None

    def acquire(self) -> bool:
        self._descriptor = os.open(self._file.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(self._descriptor), os.lstat(self._file.path)):
                return True
            raise BlockingIOError  # a run ended and deleted this file, and another made a new one
        except OSError as error:
            os.close(self._descriptor)
            if isinstance(error, BlockingIOError | FileNotFoundError):
                return False
            if error.errno not in _NO_FLOCK:
                raise
        self._lease = Lease(self._file)
        return self._lease.acquire()

    def confirm(self) -> None:
        if self._lease:
            self._lease.confirm()

    def release(self) -> None:
        if self._lease:
            self._lease.release()
            return
        try:
            self._file.remove()  # while held: a run that opened it meanwhile sees it unlinked
        finally:
            os.close(self._descriptor)


class Lease:
    """An object that its holder keeps rewriting. Only changes are watched, so no clocks meet."""

    def __init__(self, file: StoragePath) -> None:
        self._file = file
        self._holder = {"run": uuid.uuid4().hex, "process": _identify(psutil.Process())}
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def acquire(self) -> bool:
        if not self._create():
            if not self._abandoned():
                return False
            self._write()
            time.sleep(RENEW_SECONDS / 2)  # of two runs that take over at once, the later wins
            if not self._held():
                return False
        self._renewer.start()
        return True

    def confirm(self) -> None:
        if not self._held():
            raise RunError(f"Another run took over {self._file} while this one was out of touch.")

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        if self._held():
            self._file.filesystem.rm_file(self._file.path)

    def _create(self) -> bool:
        try:
            self._file.filesystem.pipe_file(self._file.path, self._content(), mode="create")
        except OSError as error:
            status, _ = service_answer(error)
            if status == 501:
                raise InputError(
                    f"Cannot lock {self._file}: this store has no conditional writes "
                    "(If-None-Match). Write the output to a disk, then copy it there."
                ) from None
            if not isinstance(error, FileExistsError) and status not in (409, 412):
                raise
            return self._held()  # a request whose answer was lost is sent again
        return True

    def _content(self) -> bytes:
        return json.dumps(self._holder | {"renewal": uuid.uuid4().hex}).encode()

    def _write(self) -> None:
        self._file.write(self._content())

    def _read(self) -> dict:
        """Empty if there is no lease. On a disk the file may be there without one."""
        content = self._file.read() or b""
        return json.loads(content) if content.startswith(b"{") else {}

    def _held(self) -> bool:
        return self._read().get("run") == self._holder["run"]

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            try:
                if not self._held():
                    return
                self._write()
            except Exception:  # the store may come back; `confirm` decides before any commit
                continue

    def _abandoned(self) -> bool:
        if not (seen := self._read()):
            return True
        process = seen["process"]
        if process["machine"] == _machine():
            return not _alive(process)
        deadline = time.monotonic() + EXPIRE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 2)
            if (now := self._read()) != seen:
                return not now
        return True


def _machine() -> list[object]:
    """Containers may share a host name, but each has its own first process."""
    return [socket.gethostname(), psutil.Process(psutil.pids()[0]).create_time()]


def _identify(process: psutil.Process) -> dict[str, object]:
    return {"machine": _machine(), "id": process.pid, "started": process.create_time()}


def _alive(recorded: dict) -> bool:
    try:
        process = psutil.Process(recorded["id"])
        return _identify(process) == recorded and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
