"""Translate between SAE-Lens's metadata and our origins."""

import re
from dataclasses import dataclass
from typing import Any

from sae_lens.saes.sae import SAEMetadata

from tokmix_lens.core.model_names import shareable_name
from tokmix_lens.core.origin import Origin
from tokmix_lens.core.reading import Reading
from tokmix_lens.core.site import Site, hook_name, parse_site

_TRANSFORMERS_BLOCK = re.compile(r"(?:\w+\.)+(?:layers|h)\.(\d+)")
_PROCESSING = ["fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases"]
# SAE-Lens's loader names the wrong model for these releases, which we know by their Neuronpedia ids.
_MISNAMED = {"deepseek-r1-distill-llama-8b": "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"}
_LOCAL_PATH = re.compile(r"[/\\~]|[A-Za-z]:[/\\]|\.\.?[/\\]")


@dataclass(frozen=True)
class Expectations:
    """What an SAE's metadata says of the activations that it was trained on."""

    model: str | None
    site: Site
    centred: bool
    folded: bool
    reading: Reading
    origin: Origin | None
    """Known for an SAE that was trained or exported here."""
    positions: slice
    """Those of a window that it was trained on."""

    @classmethod
    def of(cls, metadata: SAEMetadata) -> "Expectations":
        kwargs = metadata.get("model_from_pretrained_kwargs") or {}
        bos, origin = metadata.get("prepend_bos"), metadata.get("tokmix_origin")
        positions, length = slice(*metadata.get("seqpos_slice") or [None]), metadata.get("context_size")
        if length or (positions.stop or 0) > 0:
            length = positions.indices(length or positions.stop)[1]
        listed_under = str(metadata.get("neuronpedia_id")).partition("/")[0]
        return cls(
            model=_MISNAMED.get(listed_under, metadata.get("model_name")),
            site=_site_of(metadata.get("hook_name")),
            centred=bool(kwargs.get("center_writing_weights")),
            folded=bool(kwargs.get("fold_ln")),
            reading=Reading.from_json({"bos": bos is None or bos, "max_length": length}),
            origin=origin and Origin.from_json(origin),
            positions=positions,
        )

    def check_positions(self) -> None:
        """Refuse an SAE that has never seen some of the positions that we would give it."""
        start, step = self.positions.start, self.positions.step
        unplaced_end = self.positions.stop is not None and not self.reading.max_length
        if start not in (None, 0, 1) or step not in (None, 1) or unplaced_end:
            raise ValueError(
                f"This SAE was trained with seqpos_slice={(start, self.positions.stop, step)}, and we use "
                "every position after the first. To use it on all of those anyway, set "
                "sae.cfg.metadata.seqpos_slice = None and call from_sae_lens again."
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
        steps = ["center_writing_weights"] if centred else []
        if site == "final" and origin.processing == "processed":
            steps = _PROCESSING
        metadata.model_name, metadata.tokmix_origin = shareable_name(origin.model), origin.to_json()
        metadata.model_from_pretrained_kwargs = dict.fromkeys(steps, True)
        metadata.prepend_bos = origin.reading.bos
        metadata.context_size = origin.reading.max_length or 128
    return metadata


def without_local_paths(config: Any) -> Any:
    """An SAE's config, fit to share: each path on someone's machine is cut to its last name."""
    if isinstance(config, dict):
        return {name: without_local_paths(value) for name, value in config.items()}
    return shareable_name(config) if isinstance(config, str) and _LOCAL_PATH.match(config) else config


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
    last = re.split(r"/|--", shareable_name(name))[-1].lower()
    return re.sub(r"^meta-|(?<=^gpt2)-small$|-hf$|-v0\.1$", "", last)
