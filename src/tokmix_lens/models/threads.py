"""Keep apart the threads that share a model."""

import functools
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

MAIN = 0
_LINEAGE = "_tokmix_lens_lineage"


class Lock:
    """A re-entrant lock. A copy of it is a new lock, so that what holds one can be copied and pickled."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: Any) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


class PerThread(threading.local):
    """Attributes of which each thread has its own. nnsight's greenlets share their thread's."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


REWIRING = Lock()
"""Held while hooks and wrappers go on a model or come off it, and never during a pass."""


def lineage() -> tuple[int, ...]:
    """The numbers of the threads that are known to have started this one, and last its own."""
    thread = threading.current_thread()
    if thread is threading.main_thread():
        return (MAIN,)
    return vars(thread).get(_LINEAGE) or vars(thread).setdefault(_LINEAGE, (MAIN, uuid.uuid4().int))


def this_thread() -> int:
    """This thread's number. Unlike its `ident`, it is never used again."""
    return lineage()[-1]


@contextmanager
def following_new_threads() -> Iterator[None]:
    """Note which thread starts which. Python keeps no record, so `Thread.start` is wrapped meanwhile."""
    with REWIRING:
        start: Any = threading.Thread.start
        if not hasattr(start, "followers"):
            start = threading.Thread.start = _noting_lineage(start)  # type: ignore[method-assign]
        start.followers.append(None)
    try:
        yield
    finally:
        with REWIRING:
            start.followers.pop()
            if not start.followers and threading.Thread.start is start:
                threading.Thread.start = vars(start)["__wrapped__"]  # type: ignore[method-assign]


def _noting_lineage(start: Callable[[threading.Thread], None]) -> Any:
    @functools.wraps(start)
    def noting(thread: threading.Thread) -> None:
        vars(thread).setdefault(_LINEAGE, (*lineage(), uuid.uuid4().int))
        start(thread)

    vars(noting)["followers"] = []
    return noting


def only_in_this_thread(callback: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that does nothing in the passes of other threads."""
    return functools.partial(_call_in, this_thread(), callback)


def _call_in(thread: int, callback: Callable[..., Any], *args: Any) -> Any:
    return callback(*args) if this_thread() == thread else None
