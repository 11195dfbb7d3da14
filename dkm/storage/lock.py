"""One run at a time on an output. A killed run must never block the next one."""

import json
import socket
import threading
import time
import uuid
from typing import Protocol

import filelock
import psutil

from dkm.errors import RunError
from dkm.storage.place import Place

RENEW_SECONDS = 2.0
EXPIRE_SECONDS = 30.0


class Lock(Protocol):
    def acquire(self) -> bool:
        """Take the lock, unless a live run holds it."""

    def confirm(self) -> None:
        """Raise if the lock was lost."""

    def release(self) -> None:
        """Give the lock up and delete its file."""


def lock_for(file: Place) -> Lock:
    return FileLock(file) if file.local else Lease(file)


class FileLock:
    """The operating system's lock, which ends with its process."""

    def __init__(self, file: Place) -> None:
        self._file = file
        self._lock = filelock.FileLock(file.path, blocking=False)

    def acquire(self) -> bool:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            return False
        return True

    def confirm(self) -> None:
        pass

    def release(self) -> None:
        self._file.remove()  # while held: a run that opened it meanwhile sees it unlinked
        self._lock.release()


class Lease:
    """An object that its holder keeps rewriting. Only changes are watched, so no clocks meet."""

    def __init__(self, file: Place) -> None:
        self._file = file
        self._holder = {"run": uuid.uuid4().hex, "process": _identify(psutil.Process())}
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def acquire(self) -> bool:
        try:
            self._write("create")
        except FileExistsError:
            if not self._abandoned():
                return False
            self._write("overwrite")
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

    def _write(self, mode: str) -> None:
        lease = json.dumps(self._holder | {"renewal": uuid.uuid4().hex})
        self._file.filesystem.pipe_file(self._file.path, lease.encode(), mode=mode)

    def _held(self) -> bool:
        return json.loads(self._file.read() or "{}").get("run") == self._holder["run"]

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            try:
                if not self._held():
                    return
                self._write("overwrite")
            except Exception:  # the store may come back; `confirm` decides before any commit
                continue

    def _abandoned(self) -> bool:
        seen = self._file.read()
        if seen is None:
            return True
        process = json.loads(seen)["process"]
        if process["machine"] == _machine():
            return not _alive(process)
        deadline = time.monotonic() + EXPIRE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 2)
            if (now := self._file.read()) != seen:
                return now is None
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
