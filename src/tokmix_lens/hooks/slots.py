"""Put hooks on a model and take them off, leaving everyone else's alone."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.hooks import RemovableHandle

from tokmix_lens.core.site import Site, parse_site
from tokmix_lens.hooks.hook import BoundHook, Hook, Stream
from tokmix_lens.hooks.hosts.base import Host, is_registered
from tokmix_lens.hooks.measure import site_origins

_MEASUREMENT: ContextVar[object | None] = ContextVar("measurement", default=None)


@contextmanager
def attached_hooks_aside() -> Iterator[None]:
    """The rule for every fit and measure: of our hooks, only those that it is given itself act."""
    token = _MEASUREMENT.set(object())
    try:
        yield
    finally:
        _MEASUREMENT.reset(token)


@dataclass(eq=False)
class Handle:
    """Undoes one `add_hook`, by `remove()` or as a context manager."""

    _slot: "_Slot"
    _bound: BoundHook
    _scoped: bool
    _measurement: object | None

    def remove(self) -> None:
        """Take the hook off. Does nothing if it is already gone or has been replaced."""
        if self in self._slot.stack:
            self._slot.stack.remove(self)
        tidy(self._slot.host)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *error: Any) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"Handle({self._bound.hook!r})"


class Handles(list[Handle]):
    """Undoes an `add_hook` of several hooks, as a `Handle` does one."""

    def remove(self) -> None:  # type: ignore[override]
        for handle in self:
            handle.remove()

    def __enter__(self) -> "Handles":
        return self

    def __exit__(self, *error: Any) -> None:
        self.remove()


class _Slot:
    """One place in a site's order of hooks, for one source and verb. The newest hook in it acts."""

    def __init__(self, host: Host, site: Site, permanent: bool) -> None:
        self.host, self.site = host, site
        self.stack: list[Handle] = []
        self.handle = host.tap(site, self)
        self.guard = host.guard(site, self.handle)
        host.enlist(site, self.handle, permanent)

    def acting(self) -> Handle | None:
        now = _MEASUREMENT.get()
        return next((h for h in reversed(self.stack) if now is None or h._measurement is now), None)

    def __call__(self, stream: Stream) -> Stream:
        if (handle := self.acting()) is None:
            return stream
        bound = handle._bound
        return bound(stream, self.host.tracker.grid(stream) if bound.hook.needs_grid else None)


def bind(host: Host, hook: Hook) -> BoundHook:
    """Check a hook against a model, changing nothing."""
    if not isinstance(hook, Hook):
        raise TypeError(f"Wanted a Hook, such as direction.steer(alpha=4), but got a {type(hook).__name__}.")
    in_range = isinstance(hook.site, str) or hook.site < host.n_layers
    if hook.origin is not None and not hook.transfer and not in_range:
        raise ValueError(
            f"This hook came from another model: it is for block {hook.site} of {hook.origin.model}, and "
            f"{host.name} has {host.n_layers} blocks. To use it on purpose, pass site= and transfer=True."
        )
    site = parse_site(hook.site, host.n_layers)
    return replace(hook, site=site).bind(site_origins(host, [site])[site])


def place(host: Host, bound: BoundHook, *, scoped: bool, permanent: bool = False, nth: int = 0) -> Handle:
    """Add a hook. It replaces an earlier one of its kind: for good, or if `scoped` until it is removed.

    `nth` tells apart hooks of one kind that were given together, which all act.
    """
    tidy(host)
    hook = bound.hook
    if not scoped and any(
        hook.site == other.site and hook.edit.repeats(other.edit) for other in attached(host)
    ):
        warnings.warn(
            f"A copy of this {type(hook.edit.source).__name__.lower()} already has a {hook.edit.verb} "
            "hook here, and now both act. If you ran a cell again, start it with clear_hooks(model).",
            stacklevel=3,
        )
    key = (*hook.kind, nth)
    if key not in host.slots:
        host.slots[key] = _Slot(host, hook.site, permanent)
    slot = host.slots[key]
    if not scoped:
        slot.stack[:] = [earlier for earlier in slot.stack if earlier._scoped]
        host.delist(slot.site, slot.handle)
        host.enlist(slot.site, slot.handle, permanent)
    slot.stack.append(Handle(slot, bound, scoped, _MEASUREMENT.get()))
    for reader in host.readers:  # A recording sees the stream after every edit, even one added later.
        table: Any = reader.hooks_dict_ref()
        table.move_to_end(reader.id)
    tidy(host)
    return slot.stack[-1]


def attached(host: Host) -> list[Hook]:
    """The hooks that act now."""
    tidy(host)
    return [handle._bound.hook for slot in host.slots.values() if (handle := slot.acting())]


def clear(host: Host) -> None:
    """Remove every hook of ours."""
    for slot in host.slots.values():
        slot.stack.clear()
    tidy(host)


def add_reader(host: Host, site: Site, read: Callable[[Stream], Stream | None]) -> RemovableHandle:
    """Add a tap that needs positions and stays behind our edits. Call `tidy` after removing it."""
    host.readers.append(host.tap(site, read))
    tidy(host)
    return host.readers[-1]


def tidy(host: Host) -> bool:
    """Drop what has been removed, by us or by `reset_hooks`. Returns whether anything is left."""
    for key, slot in list(host.slots.items()):
        if not slot.stack or not is_registered(slot.handle):
            slot.stack.clear()
            for handle in filter(None, (slot.handle, slot.guard)):
                handle.remove()
            host.delist(slot.site, slot.handle)
            del host.slots[key]
    host.readers = list(filter(is_registered, host.readers))
    placed = [handle._bound.hook for slot in host.slots.values() for handle in slot.stack]
    host.watch(bool(host.readers) or any(hook.needs_grid for hook in placed))
    return bool(placed or host.readers)
