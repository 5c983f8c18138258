"""Let one writer at a time into a folder, among threads and processes alike.

A save waits for its turn. A long job holds its folder throughout, and others are refused at once.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

_JOB, _TURN = LOCK_FILES = ".tokmix-lock", ".tokmix-turn"
_holders: dict[Path, tuple[int, int]] = {}


@contextmanager
def turn(folder: Path) -> Iterator[None]:
    """Wait until no other save to this folder is under way."""
    with _file_lock(folder / _TURN, wait=True):
        yield


@contextmanager
def for_save(folder: Path) -> Iterator[None]:
    """Take a turn, and refuse a folder that someone else's job holds."""
    ours = _holders.get(folder.resolve()) == _this_thread()
    with turn(folder), ExitStack() as stack:
        if not ours:
            stack.enter_context(_file_lock(folder / _JOB, wait=False))
        yield


@contextmanager
def for_job(folder: Path) -> Iterator[None]:
    """Hold a folder, so that only this thread saves to it. The lock ends if the process is killed."""
    place = folder.resolve()
    with ExitStack() as stack:
        with turn(place):
            stack.enter_context(_file_lock(place / _JOB, wait=False))
        _holders[place] = _this_thread()
        stack.callback(_holders.pop, place)
        yield


def contents(folder: Path) -> list[str]:
    """The names in a folder, apart from our locks."""
    return [name for name in os.listdir(folder) if name not in LOCK_FILES]


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


@contextmanager
def _file_lock(path: Path, wait: bool) -> Iterator[None]:
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=-1 if wait else 0, poll_interval=0.005)
    except filelock.Timeout:
        raise FileExistsError(
            f"Another job is writing to {path.parent}. Wait for it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        # Deleted while it is still held: filelock makes a waiter that gets the deleted file try again.
        # Windows refuses this, and there filelock deletes the file itself.
        with suppress(OSError):
            path.unlink()
        lock.release()
