"""Put hooks on a model and take them off, leaving everyone else's alone."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.hooks import RemovableHandle

from tokmix_lens.core.checks import listing
from tokmix_lens.core.site import Site, parse_site
from tokmix_lens.hooks.hook import BoundHook, Hook, Stream
from tokmix_lens.hooks.hosts.base import Host, is_registered
from tokmix_lens.hooks.measure import site_origins


@dataclass(eq=False)
class Handle:
    """Undoes one `add_hook`, by `remove()` or as a context manager."""

    _slot: "_Slot"
    _bound: BoundHook
    _scoped: bool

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

    def __call__(self, stream: Stream) -> Stream:
        bound = self.stack[-1]._bound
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
    slot.stack.append(Handle(slot, bound, scoped))
    for reader in host.readers:  # A recording sees the stream after every edit, even one added later.
        table: Any = reader.hooks_dict_ref()
        table.move_to_end(reader.id)
    tidy(host)
    return slot.stack[-1]


def attached(host: Host, scoped: bool = True) -> list[Hook]:
    """The hooks that act now; with `scoped=False`, only those that `add_hook` put there."""
    tidy(host)
    acting = [slot.stack[-1] for slot in host.slots.values()]
    return [handle._bound.hook for handle in acting if scoped or not handle._scoped]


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


def check_unhooked(host: Host) -> None:
    """Refuse a model that still has one of our hooks."""
    if left_on := attached(host):
        raise ValueError(
            f"{listing(left_on)} is on the model, and would change every figure. Call clear_hooks(model) "
            "first."
        )
