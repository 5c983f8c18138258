"""Wrap a method of one module, and keep `torch.compile` out of it meanwhile.

Compiled code does not notice that a torch hook has come or gone, but it does notice that a module has a
`forward` of its own. Importing this file imports torch's compiler, so it is imported when first needed.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import innermost_fn

from tokmix_lens.models.removable import Removable
from tokmix_lens.models.threads import REWIRING

_uncompiled = torch.compiler.disable(
    reason="A model runs uncompiled while a tokmix_lens hook or recording is on it. Compile it without "
    "fullgraph=True, or remove them with clear_hooks(model)."
)


@_uncompiled
def call_uncompiled(callback: Callable[..., Any], /, *args: Any) -> Any:
    """Call a torch hook of ours as plain Python, also from compiled code."""
    return callback(*args)


class Override(Removable):
    """Has `around(method, ...)` take a method's calls. Overrides can be removed in any order."""

    def __init__(self, owner: nn.Module, name: str, around: Callable[..., Any] | None) -> None:
        self.around = around
        with REWIRING:
            method = owner.__dict__.get(name)
            if not isinstance(method, _Method):
                method = owner.__dict__[name] = _Method(owner, name, method)
            method.overrides = (*method.overrides, self)
        self._method = method

    def remove(self) -> None:
        with REWIRING:
            self._method.drop(self)


class _Method:
    """Stands in for a method on one instance, which it holds weakly."""

    def __init__(self, owner: nn.Module, name: str, previous: Any) -> None:
        self._owner, self.__name__, self._previous = weakref.ref(owner), name, previous
        self.overrides: tuple[Override, ...] = ()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_method, (), self.__dict__ | {"_owner": self._owner()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _owner=weakref.ref(state["_owner"]))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # nnsight takes any other class here to mean that its own forward is no longer called.
        kind = type(self.__dict__.get("_previous"))
        return kind if kind.__module__.startswith("nnsight.") else _Method

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self._previous is not None:
            return innermost_fn(self._previous)
        if (owner := self._owner()) is None:
            raise ReferenceError("The model has been deleted. Keep it in a variable while you use it.")
        return getattr(type(owner), self.__name__).__get__(owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The compiler must meet the next line, so that with fullgraph=True its error gives our reason.
        return self._call(args, kwargs)

    @_uncompiled
    def _call(self, args: Any, kwargs: Any) -> Any:
        call = self.__wrapped__
        for override in self.overrides:
            if override.around is not None:
                call = functools.partial(override.around, call)
        return call(*args, **kwargs)

    def drop(self, override: Override) -> None:
        """Take one override off. With the last, the earlier method is back, unless ours has been wrapped."""
        self.overrides = tuple(each for each in self.overrides if each is not override)
        owner = self._owner()
        if self.overrides or owner is None or owner.__dict__.get(self.__name__) is not self:
            return
        if self._previous is None:
            del owner.__dict__[self.__name__]
        else:
            owner.__dict__[self.__name__] = self._previous


def _new_method() -> _Method:
    return object.__new__(_Method)
