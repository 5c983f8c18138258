"""What every host provides, and what they all do alike."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tokmix_lens.core.site import Site
from tokmix_lens.core.vocabulary import Vocabulary
from tokmix_lens.hooks.hook import Stream, stream_of, with_stream
from tokmix_lens.hooks.passes import Generation, Tracker

Tap = Callable[[Stream], Stream | None]


class Host(ABC):
    """One attached model: where its parts are, and how to run it.

    The model owns its host, so the way back is weak and parts are looked up anew each time: deleting the
    model frees it at once. Callbacks are bound methods or partials, never closures, so that a deep copy
    of the model gets a host and hooks of its own.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self.tracker = Tracker()
        self.given_tokenizer: Any = None
        self.slots: dict[Any, Any] = {}
        self.readers: list[RemovableHandle] = []
        self.measured: dict[Any, Any] = {}
        self._vocabulary: tuple[Any, Vocabulary] | None = None
        self._watchers: list[RemovableHandle | Override] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_model": self.model, "_vocabulary": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _model=weakref.ref(state["_model"]))

    @property
    def model(self) -> Any:
        if (model := self._model()) is None:
            raise ReferenceError("The model has been deleted. Keep it in a variable while you use it.")
        return model

    @property
    def network(self) -> Any:
        """The module that holds every weight."""
        return self.model

    @property
    def tokenizer(self) -> Any:
        return (
            self.given_tokenizer
            if self.given_tokenizer is not None
            else getattr(self.model, "tokenizer", None)
        )

    @property
    def vocabulary(self) -> Vocabulary:
        tokenizer = self.tokenizer
        key = tokenizer is not None and (id(tokenizer), len(tokenizer))
        if self._vocabulary is None or self._vocabulary[0] != key:
            self._vocabulary = key, Vocabulary.of(tokenizer)
        return self._vocabulary[1]

    @property
    def n_layers(self) -> int:
        return len(self.blocks)

    @property
    def device(self) -> torch.device:
        """Where token ids go. An offloaded model moves them by itself."""
        device = next(self.network.parameters()).device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def stop_ids(self) -> set[int]:
        """The tokens that end a generation."""
        configured = getattr(getattr(self.network, "generation_config", None), "eos_token_id", None)
        return _id_set(configured) | _id_set(getattr(self.tokenizer, "eos_token_id", None))

    @property
    def pad_id(self) -> int | None:
        """The token that users pad with: the tokenizer's, or else EOS."""
        pad_id = getattr(self.tokenizer, "pad_token_id", None)
        return min(self.stop_ids, default=None) if pad_id is None else pad_id

    @property
    def folded(self) -> bool:
        """Whether the host says that it has processed the weights."""
        return False

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def d_model(self) -> int: ...

    @property
    @abstractmethod
    def n_vocab(self) -> int:
        """The number of rows in the embedding."""

    @property
    @abstractmethod
    def n_ctx(self) -> int | None: ...

    @property
    @abstractmethod
    def blocks(self) -> nn.ModuleList: ...

    @property
    @abstractmethod
    def final_norm(self) -> nn.Module | None:
        """The norm whose output is the head's input, if there is one."""

    @abstractmethod
    def tap_head(self, tap: Tap) -> RemovableHandle:
        """Tap the head's input, after every site. Here alone the stream may change its shape."""

    @abstractmethod
    def head(self) -> Float[Tensor, "vocab d_head"]:
        """The head's weight as stored, not copied."""

    @abstractmethod
    def module_at(self, site: Site) -> nn.Module:
        """The module whose output is this site."""

    @abstractmethod
    def forward(
        self, ids: Int[Tensor, "batch pos"], mask: Int[Tensor, "batch seen"], cache: Any
    ) -> Float[Tensor, "batch pos vocab"]:
        """Run new tokens. `mask` also covers those in `cache`, which is extended in place."""

    @abstractmethod
    def new_cache(self, batch: int) -> Any: ...

    @abstractmethod
    def hookable(self) -> list[nn.Module]:
        """The modules on which users put hooks of their own."""

    @abstractmethod
    def _watch(self) -> "list[RemovableHandle | Override]":
        """Start reporting passes to the tracker."""

    def tap(self, site: Site, tap: Tap) -> RemovableHandle:
        """Call `tap` on the stream at a site. What it returns, if anything, takes the stream's place."""
        if site == "final" and self.final_norm is None:
            raise ValueError(
                f"{self.name} has no norm right before its head, so no site 'final'. Use a block."
            )
        return self.module_at(site).register_forward_hook(functools.partial(_on_output, tap))

    def enlist(self, site: Site, handle: RemovableHandle, permanent: bool) -> None:
        """Make a tap known to the host's own hook management, if it has any."""
        return

    def guard(self, site: Site, handle: RemovableHandle) -> RemovableHandle | None:
        """Make a pass fail if the host has since cut a tap out of the model."""
        return None

    def delist(self, site: Site, handle: RemovableHandle) -> None:
        """Undo `enlist`."""
        return

    def watch(self, wanted: bool) -> None:
        """Track passes, or stop. While nothing needs positions, the model carries nothing for them."""
        if wanted and not self._watchers:
            self._watchers = self._watch()
        elif not wanted:
            while self._watchers:
                self._watchers.pop().remove()
            self.tracker.current = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch dropout off, and leave each module's mode as it was."""
        training = [module for module in self.network.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True

    def override(self, owner: nn.Module, name: str, around: Callable[..., Any]) -> "Override":
        """Have `around(method, ...)` take a method's calls, on this one module."""
        inner = getattr(owner, name)
        override = Override(owner, name, owner.__dict__.get(name))
        owner.__dict__[name] = functools.update_wrapper(
            functools.partial(around, inner), inner, ("__name__", "__doc__"), ()
        )
        return override

    def _generate(self, inner: Callable[..., Any], width: int | None, args: Any, kwargs: Any) -> Any:
        stops = _id_set(kwargs["eos_token_id"]) if "eos_token_id" in kwargs else self.stop_ids
        generation = Generation(stops if kwargs.get("stop_at_eos", True) else set(), width)
        return self.tracker.generating(generation, lambda: inner(*args, **kwargs))


@dataclass
class Override:
    """A method that is wrapped on one instance."""

    owner: nn.Module
    name: str
    previous: Any

    def remove(self) -> None:
        self.owner.__dict__.pop(self.name, None)
        if self.previous is not None:
            self.owner.__dict__[self.name] = self.previous


def is_registered(handle: RemovableHandle) -> bool:
    """Whether a torch hook is still in place."""
    return handle.id in (handle.hooks_dict_ref() or ())


def weight_of(module: Any) -> Tensor:
    """A module's weight, fetched if it is offloaded."""
    if not module.weight.is_meta:
        return module.weight.detach()
    from accelerate.utils import align_module_device

    with align_module_device(module, "cpu"):
        return module.weight.detach()


def _on_output(tap: Tap, module: nn.Module, args: Any, output: Any) -> Any:
    stream = tap(stream_of(output))
    return None if stream is None else with_stream(output, stream)


def _id_set(ids: Any) -> set[int]:
    return set() if ids is None else set(torch.as_tensor(ids).flatten().tolist())
