"""Decide which model a command runs, and load it."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import tokmix_lens as tml
from tokmix_lens.core.messages import listing
from tokmix_lens.core.model_names import is_hub_id


def load(name: str, dtype: str = "float32", device: str | None = None) -> Any:
    """Load a model, saying so on stderr."""
    import torch

    from tokmix_lens.core.checks import check_choice

    check_choice("--dtype", dtype, ("float32", "bfloat16", "float16"))
    print(f"Loading {name} ...", file=sys.stderr)
    check_device(device)
    try:
        return tml.load_model(name, host="transformers", dtype=getattr(torch, dtype), device=device)
    except OSError as error:
        raise OSError(
            f"Can't load the model {name!r}: name its id or its folder with --model. {error}"
        ) from error


def check_device(device: str | None) -> None:
    """Refuse a `--device` that is not there."""
    import torch

    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {device} can't be used here ({error}). Try --device cpu.") from error


def model_for(given: str | None, objects: Mapping[str, Any]) -> str:
    """`--model` if it was given, or else the model that these objects, by name, were made on."""
    if given is not None:
        return given
    recorded = {name: model for name, each in objects.items() if (model := _recorded(each))}
    if not recorded:
        raise ValueError(f"It is not recorded which model {listing(objects)} is for. Name it with --model.")
    loadable = {name: _loadable(model) for name, model in recorded.items()}
    for name, model in loadable.items():
        if model is None:
            raise ValueError(
                f"{name!r} was made on {recorded[name]}, which is a local folder or not a known id. Name "
                "the model's folder or id with --model."
            )
    if len(models := sorted(set(filter(None, loadable.values())))) > 1:
        raise ValueError(f"These were made on different models: {listing(models)}. Name one with --model.")
    return models[0]


def _recorded(saved: Any) -> str | None:
    """An SAE from a release has no origin, but its metadata names a model."""
    return saved.origin.model if saved.origin else getattr(getattr(saved, "expects", None), "model", None)


def _loadable(name: str) -> str | None:
    """What transformers loads for this name. Nothing is guessed, so that no other model is fetched."""
    if os.path.isabs(name) and os.path.isdir(name):
        return name
    if not is_hub_id(name):
        return None
    if "/" in name:
        return name
    from transformer_lens.supported_models import MODEL_ALIASES, OFFICIAL_MODEL_NAMES

    # TransformerLens and SAE-Lens record short names, such as gpt2-small or pythia-70m.
    for official in OFFICIAL_MODEL_NAMES:
        if name.lower() in map(str.lower, (official.split("/")[-1], *MODEL_ALIASES.get(official, ()))):
            return official
    return None
