"""`TransformerBridge`, from TransformerLens 3 and 4."""

import functools
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn

from tokmix_lens.core.site import Site
from tokmix_lens.models.hosts.transformer_lens_base import LensHost
from tokmix_lens.models.hosts.transformers import HuggingFaceHost
from tokmix_lens.models.removable import Removable


class BridgeHost(LensHost, HuggingFaceHost):
    """A bridge around a transformers model, in compatibility mode or not."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        has_parts = hasattr(model, "blocks") and hasattr(model, "unembed")
        if not has_parts or not hasattr(self.network, "get_input_embeddings"):
            raise ValueError(
                f"This bridge wraps {type(self.network).__name__}, and a decoder-only transformers model "
                "with an LM head is wanted. Boot one with TransformerBridge.boot_transformers."
            )
        if self._cache_name == "cache" and version("transformer-lens").startswith("3."):
            for block in self.blocks:
                if isinstance(attention := getattr(block, "attn", None), nn.Module):
                    attention.register_forward_pre_hook(_hand_over_cache, with_kwargs=True)
        # A bridge keeps a pass's batch size and KV cache in attributes, so threads must take turns at it.
        for name, around in (("forward", self._pass_alone), ("_generate_tokens", self._steps_alone)):
            if (inner := getattr(model, name, None)) is not None:
                wrapper = functools.partial(around, inner)
                model.__dict__[name] = functools.update_wrapper(wrapper, inner, ("__name__", "__doc__"), ())

    def _pass_alone(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            return forward(*args, **kwargs)

    def _steps_alone(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        steps = generate(*args, **kwargs)
        while True:
            with self.lock:
                self.model.__dict__.pop("_last_hf_cache", None)  # Left by another thread's pass.
                step = next(steps, None)
            if step is None:
                return
            yield step

    @property
    def network(self) -> Any:
        return self.model.original_model

    @property
    def folded(self) -> bool:
        return self.model._weights_processed  # SAE-Lens processes weights without setting compatibility_mode.

    @property
    def final_norm(self) -> nn.Module | None:
        direct = self.model.unembed.original_component.weight.shape[1] == self.d_model
        return getattr(self.model, "ln_final", None) if direct else None

    def head(self) -> Float[Tensor, "vocab d_head"]:
        return self.matrix_of(self.model.unembed.original_component)

    def module_at(self, site: Site) -> nn.Module:
        if site == "final":  # Not the head's own input, which transformers slices while it generates.
            return self.model.ln_final.hook_out
        return self.model.blocks[0].hook_in if site == "embed" else self.model.blocks[site].hook_out

    def forward(
        self, ids: Int[Tensor, "batch pos"], mask: Int[Tensor, "batch seen"], cache: Any
    ) -> Float[Tensor, "batch pos vocab"]:
        return self.model(ids, **self._arguments(ids, mask, cache))

    def block_parts(self, index: int) -> dict[str, list[Any]]:
        block = self.blocks[index]

        def layers(part: str, *names: str) -> list[Any]:
            found = getattr(block._modules.get(part), "_modules", {})
            return [found[name].original_component for name in names if found.get(name) is not None]

        first, second = (block._modules.get(name) for name in ("ln1", "ln2"))
        return {
            "attention_norm": [first] if first else [],
            "attention_in": layers("attn", "q", "k", "v"),
            "attention_out": layers("attn", "o"),
            "mlp_norm": [second or first] if first else [],
            "mlp_in": layers("mlp", "in", "gate"),
            "mlp_out": layers("mlp", "out"),
        }

    def watch_passes(self) -> list[Removable]:
        return [*HuggingFaceHost.watch_passes(self), *self._watch_calls()]

    def _begin(self, shape: tuple[int, int], offset: int | None, mask: Any, ids: Tensor | None) -> None:
        super()._begin(shape, offset, self._mask_or_lengths(mask, shape[1]), ids)


def _hand_over_cache(attention: nn.Module, args: Any, kwargs: Any) -> Any:
    """Version 3 seeks the KV cache by its old name. Without it, a new token attends only to itself."""
    return args, {"past_key_values" if name == "cache" else name: value for name, value in kwargs.items()}
