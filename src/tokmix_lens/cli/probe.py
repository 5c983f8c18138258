"""`tokmix-lens probe`."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from tokmix_lens.cli.show import load, show_probe, show_steering
from tokmix_lens.core.saving import MANIFEST
from tokmix_lens.mixture.find import find_mixture
from tokmix_lens.mixture.probe import TokenMixtureProbe

_RESULTS = "results.json"
_PROMPTS = ("I think that",)
_CLASSES_STEERED = 5


def run_probe(
    data: pd.DataFrame,
    name: str,
    out: Path,
    prompts: list[str] | None,
    overwrite: bool,
    chat: bool,
    seed: int,
    options: dict[str, Any],
) -> None:
    """Fit, save, and print tokens, accuracy and continuations."""
    if out.exists() and not out.is_dir():
        raise FileExistsError(f"{out} is a file, and a folder is wanted. Choose another --out.")
    if out.exists() and any(out.iterdir()) and not overwrite:
        raise FileExistsError(f"{out} is not empty. Choose another --out, or pass --overwrite.")
    model = load(name)
    print(f"{data['label'].nunique()} classes in {name}, from {len(data)} texts")
    probe = find_mixture(
        model, data["text"], data["label"], groups=data.get("group"), chat=chat, seed=seed, **options
    )
    show_probe(probe)
    saved = _save(probe, name, out)
    print("\nSaved; open a direction with tokmix_lens.load(path, model=model):")
    print(*(f"  {path}" for path in (*saved, out / _RESULTS)), sep="\n")
    # With two classes, each direction is the other one reversed.
    for label in probe.classes_[1:] if len(probe.classes_) == 2 else probe.classes_[:_CLASSES_STEERED]:
        show_steering(model, probe.direction(label), prompts or _PROMPTS, chat, seed)


def _save(probe: TokenMixtureProbe, name: str, out: Path) -> list[Path]:
    folders = _folder_names(probe.classes_.tolist())
    earlier = (
        json.loads((out / _RESULTS).read_bytes()).get("directions", {}) if (out / _RESULTS).exists() else {}
    )
    saved = [probe.direction(label).save(out / folder) for label, folder in folders.items()]
    results = {
        "model": name,
        "site": probe.site_,
        "directions": folders,
        "tokens": probe.tokens_.drop(columns="bytes").to_dict("records"),
        "test": probe.report_.to_dict("records"),
        "validation": probe.sites_.to_dict("records"),
    }
    (out / _RESULTS).write_text(json.dumps(results, indent=1, ensure_ascii=False), encoding="utf-8")
    for manifest in list(
        out.glob(f"*/{MANIFEST}")
    ):  # The replaced run's classes must not pass for this one's.
        if manifest.parent.name in earlier.values() and not any(map(manifest.parent.samefile, saved)):
            shutil.rmtree(manifest.parent)
    return saved


def _folder_names(labels: list[str]) -> dict[str, str]:
    """A safe name for each label, distinct even where the file system ignores letter case."""
    names: dict[str, str] = {}
    for label in labels:
        name = re.sub(r"[^\w+-]+", "_", label)[:60]
        while name.casefold() in map(str.casefold, names.values()):
            name += "_"
        names[label] = name
    return names
