"""Translate between SAE-Lens's metadata and our origins."""

import re
from dataclasses import dataclass
from typing import Any

from sae_lens.saes.sae import SAEMetadata

from tokmix_lens.core.origin import Origin
from tokmix_lens.core.site import Site, hook_name, parse_site

_TRANSFORMERS_BLOCK = re.compile(r"(?:\w+\.)+(?:layers|h)\.(\d+)")
_PROCESSING = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")


@dataclass(frozen=True)
class Expectations:
    """What an SAE's metadata says of the activations that it was trained on."""

    model: str | None
    site: Site
    centred: bool
    folded: bool
    tokenisation: dict[str, Any]
    origin: Origin | None
    """Known for an SAE that was trained or exported here."""

    @classmethod
    def of(cls, metadata: SAEMetadata) -> "Expectations":
        kwargs = metadata.get("model_from_pretrained_kwargs") or {}
        bos, origin = metadata.get("prepend_bos"), metadata.get("tokmix_origin")
        return cls(
            model=metadata.get("model_name"),
            site=_site_of(metadata.get("hook_name")),
            centred=bool(kwargs.get("center_writing_weights")),
            folded=bool(kwargs.get("fold_ln")),
            tokenisation={"bos": bos is None or bos, "max_length": metadata.get("context_size")},
            origin=origin and Origin.from_json(origin),
        )

    def check_name(self, found: Origin) -> None:
        """Refuse another model. A release has no fingerprint, so the name must do."""
        if self.model is not None and _plain_name(self.model) != _plain_name(found.model):
            raise ValueError(
                f"This SAE came from another model: {self.model}, not {found.model}. If they are the same "
                "weights, say so with from_sae_lens(sae, model=model, transfer=True)."
            )


def metadata_of(origin: Origin | None, site: Site | None, centred: bool) -> SAEMetadata:
    """What SAE-Lens needs to splice and evaluate something that was made at this origin."""
    if site is None:
        raise ValueError(
            "SAE-Lens needs to know the site, and a plain tensor has none. Use Activations, or set .site."
        )
    metadata = SAEMetadata(hook_name=hook_name(site), prepend_bos=True, context_size=128)
    if origin is not None:
        steps = (
            _PROCESSING
            if site == "final" and origin.processing == "processed"
            else ("center_writing_weights",) * centred
        )
        metadata.model_name, metadata.tokmix_origin = origin.model, origin.to_json()
        metadata.model_from_pretrained_kwargs = dict.fromkeys(steps, True)
        metadata.prepend_bos = origin.tokenisation.get("bos", True)
        metadata.context_size = origin.tokenisation.get("max_length") or 128
    return metadata


def _site_of(name: Any) -> Site:
    if isinstance(name, str) and (block := _TRANSFORMERS_BLOCK.fullmatch(name)):
        return int(block[1])
    try:
        return parse_site(name, None)
    except ValueError:
        raise ValueError(
            f"This SAE is for the hook {name!r}, and wanted one between blocks: hook_resid_pre, "
            "hook_resid_post or the head's input. MLP, attention and hook_resid_mid SAEs are not supported. "
            "If the hook's name is missing, set sae.cfg.metadata.hook_name."
        ) from None


def _plain_name(name: str) -> str:
    """Without the owner, and the affixes by which TransformerLens's names differ from the hub's."""
    last = re.split(r"/|--", re.sub(r"/snapshots/\w+/?$", "", name).rstrip("/"))[-1].lower()
    return re.sub(r"^meta-|(?<=^gpt2)-small$|-hf$|-v0\.1$", "", last)
