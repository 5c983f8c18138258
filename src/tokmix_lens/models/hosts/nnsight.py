"""nnsight models.

An nnsight model forwards unknown attributes to the module that it wraps, and that module's torch hooks
fire inside traces. So we attach to the module, and guard only what is particular to the wrapper.
"""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def unwrap(envoy: Any, has_hooks: Callable[[nn.Module], bool]) -> tuple[nn.Module, Any]:
    """The wrapped module, with real weights, and the wrapper's tokenizer."""
    if not getattr(envoy, "dispatched", True):
        envoy.dispatch()  # This swaps in new modules, so it must come before any hook.
    if hasattr(type(envoy), "_remote_backend") and "_remote_backend" not in envoy.__dict__:
        envoy.__dict__["_remote_backend"] = _RemoteGuard(envoy, has_hooks)
    return envoy._module, envoy.__dict__.get("tokenizer")


@contextmanager
def outside_trace(module: nn.Module) -> Iterator[None]:
    """Hide a pass of ours from the user's trace, if one is running."""
    forward = inspect.unwrap(module.forward, stop=lambda each: hasattr(each, "state"))
    state = getattr(forward, "state", None)
    interleaver = None if state is None else state.active()[0]
    if interleaver is None:
        yield
        return
    interleaver.interleaving = False
    try:
        yield
    finally:
        interleaver.interleaving = True


class _RemoteGuard:
    """Refuses a remote run while hooks are attached: they would stay behind without a word."""

    def __init__(self, envoy: Any, has_hooks: Callable[[nn.Module], bool]) -> None:
        self._envoy, self._has_hooks = weakref.ref(envoy), has_hooks

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        envoy: Any = self._envoy()
        if self._has_hooks(envoy._module):
            raise ValueError(
                "Attached hooks and recordings don't travel with remote=, so this run would ignore them. "
                "Remove them, and edit inside the trace: block.output = hook(block.output)."
            )
        return type(envoy)._remote_backend(envoy, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_RemoteGuard":
        return _RemoteGuard(copy.deepcopy(self._envoy(), memo), self._has_hooks)

    def __reduce__(self) -> tuple[Any, ...]:
        # The wrapper is pickled for a server that may not have this package.
        envoy: Any = self._envoy()
        return functools.partial, (type(envoy)._remote_backend, envoy)
