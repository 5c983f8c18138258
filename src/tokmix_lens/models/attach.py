"""Give a user's own model object the one-argument `add_hook`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from torch import nn

from tokmix_lens.hooks.hook import Hook, as_hooks
from tokmix_lens.models.hook_registry import REGISTRY, Registry, scope_here
from tokmix_lens.models.hosts import nnsight
from tokmix_lens.models.hosts.base import Host
from tokmix_lens.models.hosts.compile_and_peft import class_names, unwrap
from tokmix_lens.models.hosts.hooked_transformer import HookedTransformerHost
from tokmix_lens.models.hosts.transformer_bridge import BridgeHost
from tokmix_lens.models.hosts.transformers import TransformersHost
from tokmix_lens.models.threads import REWIRING

Model = TypeVar("Model")


def attach(
    model: Model, *, tokenizer: Any = None, blocks: str | None = None, final_norm: str | None = None
) -> Model:
    """Let `model.add_hook(hook)` take one of our hooks, and return the same object.

    Only this instance changes, and every other `add_hook` call still reaches the host's own method.
    Attaching again is harmless. A lazily loaded nnsight model gets its weights.

    Args:
        model: A `HookedTransformer`, a `TransformerBridge`, an nnsight model or a transformers model.
            It may be compiled, or have PEFT adapters such as LoRA.
        tokenizer: Needed only when none is on the model or stored with its checkpoint.
        blocks: For a transformers architecture that we don't know, the path of its list of blocks.
        final_norm: With `blocks`, the path of the norm before its head.
    """
    _registry_of(model, tokenizer, blocks, final_norm)
    return model


def hooked(model: Model, *hooks: Hook | Sequence[Hook]) -> AbstractContextManager[Model]:
    """Apply hooks, in order, inside a `with` block. They are gone on exit, also after an error.

    An attached hook of the same direction, verb and site is set aside until then. The block holds for its
    own thread and for the threads that this one starts, which for the main thread is all of them.
    """
    return _block(model, hooks, inherited=True)


def hooked_for_call(model: Model, *hooks: Hook | Sequence[Hook]) -> AbstractContextManager[Model]:
    """`hooked` for a `hooks=` argument, which no other thread's pass must feel."""
    return _block(model, hooks, inherited=False)


@contextmanager
def _block(model: Model, hooks: Sequence[Any], inherited: bool) -> Iterator[Model]:
    registry, flat = _registry_of(model), as_hooks(hooks)
    with scope_here(inherited and bool(flat)) as scope, registry.add(flat, scope):
        yield model


def active_hooks(model: Any) -> list[Hook]:
    """Our hooks that act on a model now, in the order in which they were added."""
    return _registry_of(model).acting()


def clear_hooks(model: Any) -> None:
    """Remove all of our hooks from a model, on any host, and leave everyone else's."""
    _registry_of(model).clear()


def host_of(model: Any) -> Host:
    """Attach a model if need be, and return its host."""
    return _registry_of(model).host


def _registry_of(
    model: Any, tokenizer: Any = None, blocks: str | None = None, final_norm: str | None = None
) -> Registry:
    wrapper_tokenizer = None
    model = unwrap(model)
    if "Envoy" in class_names(model):
        model, wrapper_tokenizer = nnsight.unwrap(model, _has_hooks)
        model = unwrap(model)
    with REWIRING:
        registry = vars(model).get(REGISTRY) if isinstance(model, nn.Module) else None
        if registry is None or blocks is not None or final_norm is not None:
            host = _new_host(model, blocks, final_norm)
            if registry is not None:
                host.given_tokenizer = registry.host.given_tokenizer
                registry.clear()  # Hooks placed by the earlier names may be in the wrong modules.
            registry = vars(model)[REGISTRY] = Registry(host)
            vars(model)["add_hook"] = _AddHook(registry)
    if tokenizer is not None:
        registry.host.given_tokenizer = tokenizer
    elif registry.host.given_tokenizer is None:
        registry.host.given_tokenizer = wrapper_tokenizer
    return registry


def _new_host(model: Any, blocks: str | None, final_norm: str | None) -> Host:
    names = class_names(model)
    for name, lens_host in (("TransformerBridge", BridgeHost), ("HookedTransformer", HookedTransformerHost)):
        if name in names:
            if blocks is not None or final_norm is not None:
                raise ValueError(f"A {name} knows its own blocks. Leave out blocks= and final_norm=.")
            return lens_host(model)
    if isinstance(model, nn.Module) and hasattr(model, "config") and hasattr(model, "get_output_embeddings"):
        return TransformersHost(model, blocks, final_norm)
    raise TypeError(
        "model must be a HookedTransformer, a TransformerBridge, an nnsight model or a transformers causal "
        f"language model, but is a {type(model).__name__}. To load one by name, use load_model(name)."
    )


def _has_hooks(module: nn.Module) -> bool:
    registry = vars(unwrap(module)).get(REGISTRY)
    return registry is not None and registry.tidy()


class _AddHook:
    """`add_hook(hook)` adds a `Hook` or a list, and returns a handle. Other calls go to the host's own."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        several = args and isinstance(args[0], list | tuple) and all(isinstance(h, Hook) for h in args[0])
        if several or (args and isinstance(args[0], Hook)):
            permanent = kwargs.pop("is_permanent", False)
            if args[1:] or kwargs:
                raise TypeError(
                    "add_hook takes one Hook, and at most is_permanent=. Give options to its verb."
                )
            handles = self._registry.add(as_hooks(args), None, permanent)
            return handles if several else handles[0]
        model = self._registry.host.model
        original = getattr(type(model), "add_hook", None)
        if original is None or (len(args) == 1 and not kwargs):
            given = ", ".join(type(value).__name__ for value in (*args, *kwargs.values()))
            raise TypeError(f"Wanted one Hook, as in add_hook(direction.steer(alpha=4)), but got ({given}).")
        return original(model, *args, **kwargs)
