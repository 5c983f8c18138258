"""Plain transformers models."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tokmix_lens.core.checks import listing
from tokmix_lens.core.site import Site
from tokmix_lens.hooks.hosts.base import Host, Override, Tap, weight_of

_LLAMA_LIKE = (
    *("gemma", "gemma2", "gemma3_text", "gpt_oss", "llama", "mistral", "mixtral", "phi3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
)
LAYOUTS: dict[str, tuple[str, str]] = {
    **dict.fromkeys(_LLAMA_LIKE, ("model.layers", "model.norm")),
    **dict.fromkeys(("bloom", "gpt2", "gpt_neo", "gptj"), ("transformer.h", "transformer.ln_f")),
    "gemma3": ("model.language_model.layers", "model.language_model.norm"),
    "gpt_neox": ("gpt_neox.layers", "gpt_neox.final_layer_norm"),
    "opt": ("model.decoder.layers", "model.decoder.final_layer_norm"),
    "phi": ("model.layers", "model.final_layernorm"),
}
"""Paths of the blocks and of the final norm, by `config.model_type`."""


class HuggingFaceHost(Host):
    """A host whose passes run through a transformers model, wrapped or not."""

    @property
    def n_vocab(self) -> int:
        return self.network.get_input_embeddings().weight.shape[0]

    _parameters: tuple[str, ...] = ()

    @property
    def _trunk_parameters(self) -> tuple[str, ...]:
        # Not a cached_property: its lock would stop nnsight from sending this package to a server.
        if not self._parameters:
            self._parameters = tuple(inspect.signature(type(self._trunk()).forward).parameters)[1:]
        return self._parameters

    @property
    def _cache_name(self) -> str:
        """Newer transformers releases renamed it, for most architectures."""
        return "cache" if "cache" in self._trunk_parameters else "past_key_values"

    def new_cache(self, batch: int) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self.network.config)

    def _arguments(self, ids: Int[Tensor, "batch pos"], mask: Int[Tensor, "batch seen"], cache: Any) -> Any:
        arguments = {"attention_mask": mask, "use_cache": cache is not None}
        if cache is not None:
            arguments[self._cache_name] = cache
        if "position_ids" in self._trunk_parameters:  # Otherwise left padding shifts positions.
            arguments["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return arguments

    def _trunk(self) -> nn.Module:
        """The module that loops over the blocks, which every way of calling the model goes through."""
        first = self.blocks[0]
        return next(
            module
            for module in self.network.modules()
            if any(isinstance(c, nn.ModuleList) and len(c) and c[0] is first for c in module.children())
        )

    def _watch(self) -> list[RemovableHandle | Override]:
        watchers: list[RemovableHandle | Override] = [
            self._trunk().register_forward_pre_hook(self._on_pass, with_kwargs=True)
        ]
        if hasattr(self.network, "generate"):
            watchers.append(self.override(self.network, "generate", self._around_generate))
        return watchers

    def _on_pass(self, trunk: nn.Module, args: Any, kwargs: Any) -> None:
        given = dict(zip(self._trunk_parameters, args, strict=False)) | kwargs
        ids, cache = given.get("input_ids"), given.get("cache", given.get("past_key_values"))
        batch, length = (ids if ids is not None else given["inputs_embeds"]).shape[:2]
        offset = 0 if cache is None else int(cache.get_seq_length())
        self._begin((batch, length), offset, given.get("attention_mask"), ids)

    def _begin(self, shape: tuple[int, int], offset: int, mask: Any, ids: Tensor | None) -> None:
        self.tracker.begin(shape, offset, mask, ids, self.pad_id)

    def _around_generate(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # With chunked prefill or a draft model, the first pass is not the prompt.
        ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        return self._generate(inner, ids.shape[1] if isinstance(ids, Tensor) else None, args, kwargs)


class TransformersHost(HuggingFaceHost):
    """A causal language model from transformers."""

    def __init__(self, model: Any, blocks: str | None = None, final_norm: str | None = None) -> None:
        super().__init__(model)
        kind = getattr(model.config, "model_type", None)
        if model.get_output_embeddings() is None:
            raise ValueError(f"{type(model).__name__} has no LM head. Load it with AutoModelForCausalLM.")
        if blocks is None and final_norm is None and kind in LAYOUTS:
            blocks, final_norm = LAYOUTS[kind]
        if blocks is None or final_norm is None:
            lists = (name for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
            raise ValueError(
                f"Can't tell where the blocks of {type(model).__name__} (model type {kind!r}) are. Name "
                "them and the norm before the head: attach(model, blocks='model.layers', "
                f"final_norm='model.norm'). Its module lists are {listing(lists)}; see print(model)."
            )
        self._blocks, self._final_norm = blocks, final_norm
        self._tokenizer_sought = False
        if not isinstance(self._part(blocks), nn.ModuleList):
            raise ValueError(
                f"blocks={blocks!r} must be a ModuleList, but is {type(self._part(blocks)).__name__}."
            )
        self._part(final_norm)

    def _part(self, path: str) -> Any:
        try:
            return functools.reduce(getattr, path.split("."), self.model)
        except AttributeError:
            raise ValueError(
                f"{type(self.model).__name__} has no module {path!r}. Name its parts as print(model) shows "
                "them: attach(model, blocks=..., final_norm=...)."
            ) from None

    @property
    def tokenizer(self) -> Any:
        if self.given_tokenizer is None and not self._tokenizer_sought:
            self._tokenizer_sought = True
            self.given_tokenizer = _tokenizer_beside(self.model.config.name_or_path)
        return self.given_tokenizer

    @property
    def name(self) -> str:
        return self.model.config.name_or_path or type(self.model).__name__

    @property
    def d_model(self) -> int:
        return self.model.config.get_text_config().hidden_size

    @property
    def n_ctx(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    @property
    def blocks(self) -> nn.ModuleList:
        return self._part(self._blocks)

    @property
    def final_norm(self) -> nn.Module | None:
        direct = self.model.get_output_embeddings().weight.shape[1] == self.d_model
        return self._part(self._final_norm) if direct else None

    def tap_head(self, tap: Tap) -> RemovableHandle:
        return self.model.get_output_embeddings().register_forward_pre_hook(lambda head, args: tap(args[0]))

    def head(self) -> Float[Tensor, "vocab d_head"]:
        return weight_of(self.model.get_output_embeddings())

    def module_at(self, site: Site) -> nn.Module:
        return self.blocks[site] if isinstance(site, int) else self._part(self._final_norm)

    def tap(self, site: Site, tap: Tap) -> RemovableHandle:
        if site != "embed":
            return super().tap(site, tap)
        return self.blocks[0].register_forward_pre_hook(functools.partial(_on_input, tap), with_kwargs=True)

    def forward(
        self, ids: Int[Tensor, "batch pos"], mask: Int[Tensor, "batch seen"], cache: Any
    ) -> Float[Tensor, "batch pos vocab"]:
        return self.model(input_ids=ids, **self._arguments(ids, mask, cache))[0]

    def hookable(self) -> list[nn.Module]:
        # Not the linear layers within: tensor parallelism is built from hooks on those.
        parts = [part for block in self.blocks for part in (block, *block.children())]
        return [*parts, self.model.get_input_embeddings(), *filter(None, [self.final_norm])]


def _on_input(tap: Tap, block: nn.Module, args: Any, kwargs: Any) -> Any:
    stream = tap(args[0] if args else kwargs["hidden_states"])
    if stream is None:
        return None
    return ((stream, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": stream})


def _tokenizer_beside(name: str) -> Any:
    """The tokenizer stored with a checkpoint, or None: token ids still work without one."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name) if name else None
    except (OSError, ValueError):
        return None
    # A folder without tokenizer files can load as a tokenizer that has only special tokens.
    return (
        tokenizer if tokenizer is not None and len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None
    )
