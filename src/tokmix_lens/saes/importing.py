"""Bring an SAE in from SAE-Lens."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAE, TrainingSAE

from tokmix_lens.core.site import parse_site
from tokmix_lens.dictionaries.dictionary import Dictionary
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.measure_origin import model_origin, site_origins
from tokmix_lens.saes.exporting import ConCASAE
from tokmix_lens.saes.sae_dictionary import SAEDictionary, assembled


def from_sae_lens(
    sae: SAE[Any] | str | os.PathLike[str],
    sae_id: str | None = None,
    *,
    model: Any = None,
    transfer: bool = False,
) -> Dictionary:
    """A residual-stream SAE as a `Dictionary`. The SAE is copied, and left as it is.

    Args:
        sae: An SAE, a folder that SAE-Lens saved, or with `sae_id` the name of a release.
        sae_id: The SAE within the release.
        model: The model that it belongs to. It is checked now, and from then on known by its fingerprint.
        transfer: Accept `model` although the SAE names another.
    """
    own = for_inference(_opened(sae, sae_id))
    dictionary = own.to_conca() if isinstance(own, ConCASAE) else _adapted(own)
    if model is None:
        if transfer:
            raise ValueError("transfer=True vouches for a model. Pass model= too.")
        return dictionary
    host = host_of(model)
    if isinstance(dictionary, SAEDictionary) and (dictionary.origin is None or transfer):
        if not transfer:
            dictionary.expects.check_name(model_origin(host)[0])
        site = parse_site(dictionary.site, host.n_layers)
        origin = site_origins(host, [site])[site]
        dictionary.check_processing(origin)
        if origin.d_model != dictionary.d_model:
            raise ValueError(
                f"This SAE has width {dictionary.d_model}, but {host.name} has {origin.d_model}. Pass its "
                "own model."
            )
        dictionary.origin = replace(origin, reading=dictionary.reading)
    dictionary.check(model)
    return dictionary.to(host.device)


def for_inference(sae: SAE[Any]) -> SAE[Any]:
    """A copy that encodes each row by itself, with a plain linear decoder."""
    config, weights = sae.cfg.to_dict(), sae.state_dict()
    if isinstance(sae, TrainingSAE):  # BatchTopK, for one, becomes JumpReLU.
        config = sae.cfg.get_inference_sae_cfg_dict()
        sae.process_state_dict_for_saving_inference(weights)
    copy = assembled(config, weights)
    if getattr(copy.cfg, "rescale_acts_by_decoder_norm", False):
        copy.fold_W_dec_norm()
        copy.cfg.rescale_acts_by_decoder_norm = False
    return copy


def _opened(sae: Any, sae_id: str | None) -> SAE[Any]:
    if isinstance(sae, SAE) and sae_id is None:
        return sae
    if not isinstance(sae, str | os.PathLike):
        raise TypeError(
            f"Wanted an SAE alone, a folder, or a release and an id, but got a {type(sae).__name__}."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty")
        if sae_id is not None:
            return SAE.from_pretrained(str(sae), sae_id)
        if not (Path(sae).expanduser() / "cfg.json").is_file():
            raise FileNotFoundError(
                f"{sae} is not a folder with SAE-Lens's cfg.json. For a release, also pass the SAE's id."
            )
        try:
            return SAE.load_from_disk(Path(sae).expanduser())
        except KeyError as error:
            raise ValueError(
                f"SAE-Lens can't read {sae}: it does not know {error}. Save a training SAE with "
                "save_inference_model, or import the package that registers its architecture."
            ) from error


@torch.no_grad()
def _adapted(sae: SAE[Any]) -> SAEDictionary:
    architecture, normalisation = sae.cfg.architecture(), sae.cfg.normalize_activations
    if "transcoder" in architecture or architecture == "temporal":
        raise ValueError(
            f"A {architecture!r} SAE does not rebuild each row from that row alone, so it is no Dictionary. "
            "Use SAE-Lens for it."
        )
    if normalisation in ("expected_average_only_in", "covariance_whitening"):
        raise ValueError(
            f"This SAE was trained on inputs scaled by {normalisation!r}, and that scale is not in its "
            "weights. Fold it in first, with fold_activation_norm_scaling_factor or "
            "fold_activation_whitening."
        )
    dictionary = SAEDictionary(sae)
    dictionary.expects.check_positions()
    sae.cfg.metadata.model_name = dictionary.expects.model
    rows = torch.randn(4, dictionary.d_model, generator=torch.Generator().manual_seed(0)).to(sae.W_dec)
    z = torch.zeros_like(dictionary.encode_rows(rows))
    base = dictionary.decode_rows(z)
    z[:, :8] = 1
    dictionary.encode_rows(rows)
    wanted = sae.W_dec[:8].sum(dim=0) * dictionary.row_scales(rows)
    if (dictionary.decode_rows(z) - base - wanted).norm() > 1e-3 * (wanted.norm() + 0.1 * base.norm()):
        raise ValueError(
            f"A Dictionary decodes as z @ W_dec plus a constant, and this {architecture!r} SAE does not. Use "
            "SAE-Lens for it."
        )
    return dictionary
