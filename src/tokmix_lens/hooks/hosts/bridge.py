"""`TransformerBridge`, from TransformerLens 3 and 4."""

from importlib.metadata import version
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tokmix_lens.core.site import Site
from tokmix_lens.hooks.hosts.base import Override, weight_of
from tokmix_lens.hooks.hosts.lens import LensHost
from tokmix_lens.hooks.hosts.transformers import HuggingFaceHost


class BridgeHost(LensHost, HuggingFaceHost):
    """A bridge around a transformers model, in compatibility mode or not."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if not all(hasattr(model, part) for part in ("blocks", "unembed")) or not hasattr(
            self.network, "get_input_embeddings"
        ):
            raise ValueError(
                f"This bridge wraps {type(self.network).__name__}, and a decoder-only transformers model "
                "with an LM head is wanted. Boot one with TransformerBridge.boot_transformers."
            )
        if self._cache_name == "cache" and version("transformer-lens").startswith("3."):
            for block in self.blocks:
                if isinstance(attention := getattr(block, "attn", None), nn.Module):
                    attention.register_forward_pre_hook(_hand_over_cache, with_kwargs=True)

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
        return weight_of(self.model.unembed.original_component)

    def module_at(self, site: Site) -> nn.Module:
        if site == "final":  # Not the head's own input, which transformers slices while it generates.
            return self.model.ln_final.hook_out
        return self.model.blocks[0].hook_in if site == "embed" else self.model.blocks[site].hook_out

    def forward(
        self, ids: Int[Tensor, "batch pos"], mask: Int[Tensor, "batch seen"], cache: Any
    ) -> Float[Tensor, "batch pos vocab"]:
        return self.model(ids, **self._arguments(ids, mask, cache))

    def _watch(self) -> list[RemovableHandle | Override]:
        return [*HuggingFaceHost._watch(self), *self._watch_calls()]

    def _begin(self, shape: tuple[int, int], offset: int, mask: Any, ids: Tensor | None) -> None:
        super()._begin(shape, offset, self._mask_or_lengths(mask, shape[1]), ids)


def _hand_over_cache(attention: nn.Module, args: Any, kwargs: Any) -> Any:
    """Version 3 seeks the KV cache by its old name. Without it, a new token attends only to itself."""
    return args, {"past_key_values" if name == "cache" else name: value for name, value in kwargs.items()}
