"""`tokmix-lens probe`."""

import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from tokmix_lens.cli.show import load, show_probe, show_steering
from tokmix_lens.core import saving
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
    folders = _folder_names(sorted(data["label"].unique()))
    earlier = _check_out(out, folders, overwrite)
    model = load(name)
    print(f"{data['label'].nunique()} classes in {name}, from {len(data)} texts")
    probe = find_mixture(
        model, data["text"], data["label"], groups=data.get("group"), chat=chat, seed=seed, **options
    )
    show_probe(probe)
    saved = _save(probe, name, out, folders, earlier)
    print("\nSaved; open a direction with tokmix_lens.load(path, model=model):")
    print(*(f"  {path}" for path in (*saved, out / _RESULTS)), sep="\n")
    # With two classes, each direction is the other one reversed.
    for label in probe.classes_[1:] if len(probe.classes_) == 2 else probe.classes_[:_CLASSES_STEERED]:
        show_steering(model, probe.direction(label), prompts or _PROMPTS, chat, seed)


def _check_out(out: Path, folders: dict[str, str], overwrite: bool) -> list[str]:
    """Refuse, before any work, to write over what is not ours. Returns the earlier run's folders."""
    if out.exists() and not out.is_dir():
        raise FileExistsError(f"{out} is a file, and a folder is wanted. Choose another --out.")
    if out.exists() and any(out.iterdir()) and not overwrite:
        raise FileExistsError(f"{out} is not empty. Choose another --out, or pass --overwrite.")
    for folder in folders.values():
        saving.check_target(out / folder, "direction")
    if not (out / _RESULTS).exists():
        return []
    try:
        return list(json.loads((out / _RESULTS).read_bytes())["directions"].values())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise FileExistsError(f"{out / _RESULTS} is not from this command. Choose another --out.") from None


def _save(
    probe: TokenMixtureProbe, name: str, out: Path, folders: dict[str, str], earlier: list[str]
) -> list[Path]:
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
    # The replaced run's classes must not pass for this one's.
    for folder in [manifest.parent for manifest in out.glob(f"*/{saving.MANIFEST}")]:
        if folder.name in earlier and not any(map(folder.samefile, saved)):
            saving.delete(folder)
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
