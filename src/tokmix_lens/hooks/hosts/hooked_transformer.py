"""TransformerLens 3's `HookedTransformer`."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tokmix_lens.core.site import Site, hook_name
from tokmix_lens.hooks.hosts.base import Override
from tokmix_lens.hooks.hosts.lens import LensHost


class HookedTransformerHost(LensHost):
    """A `HookedTransformer`, with or without weight processing."""

    _embedded: Tensor | None = None
    _begun = False

    @property
    def n_vocab(self) -> int:
        return self.model.cfg.d_vocab

    @property
    def folded(self) -> bool:
        return str(self.model.cfg.normalization_type).endswith("Pre")

    @property
    def final_norm(self) -> nn.Module | None:
        return getattr(self.model, "ln_final", None)

    def head(self) -> Float[Tensor, "vocab d_head"]:
        return self.model.W_U.detach().T

    def module_at(self, site: Site) -> nn.Module:
        return self.model.get_submodule(hook_name(site))

    def forward(
        self, ids: Int[Tensor, "batch pos"], mask: Int[Tensor, "batch seen"], cache: Any
    ) -> Float[Tensor, "batch pos vocab"]:
        # The cache keeps the mask of the tokens that it holds.
        return self.model(ids, attention_mask=mask[:, -ids.shape[1] :], past_kv_cache=cache)

    def new_cache(self, batch: int) -> Any:
        from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

        return TransformerLensKeyValueCache.init_cache(self.model.cfg, self.model.cfg.device, batch)

    def _watch(self) -> list[RemovableHandle | Override]:
        # Every block is watched because start_at_layer can make any of them the first.
        return [
            *self._watch_calls(),
            self.model.embed.register_forward_pre_hook(self._on_embed),
            *(block.register_forward_pre_hook(self._on_block, with_kwargs=True) for block in self.blocks),
        ]

    def _around_forward(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._begun = False
        return super()._around_forward(inner, *args, **kwargs)

    def _on_embed(self, embed: nn.Module, args: Any) -> None:
        self._embedded = args[0]  # generate embeds its tokens itself and hands forward the result.

    def _on_block(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if self._begun and block is not self.blocks[0]:
            return
        ids, self._embedded, self._begun = self._embedded, None, True
        batch, length = args[0].shape[:2]
        entry = kwargs.get("past_kv_cache_entry")
        self.tracker.begin(
            (batch, length),
            0 if entry is None else entry.past_keys.shape[1],
            self._mask_or_lengths(kwargs.get("attention_mask"), length),
            ids,
            self.pad_id,
        )
