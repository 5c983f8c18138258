"""What both kinds of TransformerLens model share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tokmix_lens.core.site import Site
from tokmix_lens.models.hosts.base import Host, Tap, TorchHook
from tokmix_lens.models.removable import Removable
from tokmix_lens.models.threads import PerThread, only_in_this_thread


class _Call(PerThread):
    """What one thread's call of the model has shown so far."""

    texts: tuple[list[str], Any] | None = None
    ids: torch.Tensor | None = None
    begun = False


class LensHost(Host):
    """A model whose sites are `HookPoint`s."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._call = _Call()

    @property
    def name(self) -> str:
        return self.model.cfg.model_name

    @property
    def d_model(self) -> int:
        return self.model.cfg.d_model

    @property
    def n_ctx(self) -> int | None:
        return self.model.cfg.n_ctx

    @property
    def blocks(self) -> nn.ModuleList:
        return self.model.blocks

    def tap_head(self, tap: Tap) -> TorchHook:
        on_point = only_in_this_thread(lambda point, args, stream: tap(stream))
        return self.hook(self.model.unembed.hook_in, on_point)

    def hookable(self) -> list[nn.Module]:
        return [*self.model.hook_dict.values(), *self.blocks]

    def enlist(self, site: Site, handle: TorchHook, permanent: bool) -> None:
        # HookPoint.add_hook would wrap us in a closure, which a deep copy of the model would share.
        from transformer_lens.hook_points import LensHandle

        point: Any = self.module_at(site)
        point.fwd_hooks.append(LensHandle(handle, permanent))

    def guard(self, site: Site, handle: TorchHook) -> TorchHook:
        check = functools.partial(self._check_in_place, site, self.module_at(site), handle)
        return self.hook(self.blocks[0], check, before=True)

    def delist(self, site: Site, handle: TorchHook) -> None:
        point: Any = self.module_at(site)
        if hasattr(point, "fwd_hooks"):
            point.fwd_hooks[:] = [listed for listed in point.fwd_hooks if listed.hook.id != handle.id]

    def tap_all_threads(self, site: Site, tap: Tap) -> TorchHook:
        exists = site != "final" or self.final_norm is not None
        if exists and not hasattr(self.module_at(site), "fwd_hooks"):
            raise _spliced(site)
        return super().tap_all_threads(site, tap)

    def _check_in_place(self, site: Site, point: nn.Module, handle: TorchHook, *_: Any) -> None:
        if handle.in_place and self.module_at(site) is not point:
            raise _spliced(site)

    def _watch_calls(self) -> list[Removable]:
        # Torch hooks on the root would miss run_with_hooks, which calls forward directly.
        generating = functools.partial(self._generating, None)
        wrappers: dict[str, Any] = {
            "forward": self._around_forward,
            "generate": generating,
            "generate_stream": generating,
        }
        return [self.override(self.model, name, around) for name, around in wrappers.items()]

    def _around_forward(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("input")
        self._call.texts = (given, kwargs.get("prepend_bos")) if isinstance(given, list) else None
        try:
            return inner(*args, **kwargs)
        finally:
            self._call.texts = None

    def _mask_or_lengths(self, mask: Any, width: int) -> Any:
        """TransformerLens pads a list of strings on the right and makes no mask, so we make one."""
        if mask is not None or self._call.texts is None:
            return mask
        texts, prepend_bos = self._call.texts
        lengths = [self.model.to_tokens(text, prepend_bos=prepend_bos).shape[1] for text in texts]
        return torch.arange(width) < torch.tensor(lengths)[:, None]


def _spliced(site: Site) -> ValueError:
    return ValueError(
        f"SAE-Lens has replaced site {site!r} to splice an SAE in, so no hook there would fire. Call "
        "reset_saes() and clear_hooks(model), then use from_sae_lens(sae).splice(), which composes with "
        "hooks."
    )
