"""`tokmix-lens probe`."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from tokmix_lens.cli.printing import load, show_probe, show_steering
from tokmix_lens.core import saving
from tokmix_lens.core.model_names import shareable_name
from tokmix_lens.core.table_files import as_json, save_table
from tokmix_lens.core.views import check_page
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.report.pages import save_report
from tokmix_lens.studies.find_mixture import find_mixture

_RESULTS, _REPORT = "results.json", "report.html"
_PROMPTS = ("I think that",)
_CLASSES_STEERED = 5


def run_probe(
    data: pd.DataFrame,
    loading: tuple[str, str, str | None],
    out: Path,
    prompts: list[str] | None,
    overwrite: bool,
    options: dict[str, Any],
) -> dict[str, Any]:
    """Fit, save, and print tokens, accuracy and continuations.

    `loading` is the model, its dtype and its device.
    """
    folders = _folder_names(sorted(data["label"].unique()))
    earlier = _check_out(out, folders, overwrite)
    model, name = load(*loading), loading[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not shown to beat chance")  # It is printed first.
        probe = find_mixture(model, data["text"], data["label"], groups=data.get("group"), **options)
    if notice := probe.chance_notice():
        print(notice, end="\n\n")
    print(f"{data['label'].nunique()} classes in {name}, from {len(data)} texts")
    show_probe(probe)
    results = results_of(probe, name) | {"directions": folders}
    (out / _REPORT).unlink(missing_ok=True)  # Should a prompt fail, it must not pass for this run's.
    saved = _save(probe, results, out, earlier)
    # With two classes, each direction is the other one reversed.
    steered = probe.classes_[1:] if len(probe.classes_) == 2 else probe.classes_[:_CLASSES_STEERED]
    sampling = {name: options[name] for name in ("chat", "seed")}
    views = {
        label: show_steering(model, probe.direction(label), prompts or _PROMPTS, **sampling)
        for label in steered
    }
    sections = {"The probe": probe} | {f"Toward {label}": view for label, view in views.items()}
    page = save_report(sections, out / _REPORT, title="A token mixture")
    print("\nSaved; open a direction with tokmix_lens.load(path, model=model), or with tokmix-lens steer:")
    print(*(f"  {path}" for path in (*saved, page, out / _RESULTS)), sep="\n")
    return results | {"report": page, "steering": {label: view.table for label, view in views.items()}}


def results_of(probe: TokenMixtureProbe, model: str) -> dict[str, Any]:
    """What `results.json` holds."""
    tables = {
        "tokens": probe.tokens_.drop(columns="bytes"),
        "test": probe.report_,
        "validation": probe.sites_,
    }
    return {
        "beats_chance": probe.beats_chance_,
        "model": shareable_name(model),
        "site": probe.site_,
        "n_joined": probe.n_joined_,
    } | tables


def _check_out(out: Path, folders: dict[str, str], overwrite: bool) -> list[str]:
    """Refuse, before any work, to write over what is not ours. Returns the earlier run's folders."""
    if out.exists() and not out.is_dir():
        raise FileExistsError(f"{out} is a file, and a folder is wanted. Choose another --out.")
    if out.exists() and any(out.iterdir()) and not overwrite:
        raise FileExistsError(f"{out} is not empty. Choose another --out, or pass --overwrite.")
    for folder in folders.values():
        saving.check_target(out / folder, "direction")
    if out.exists():
        check_page(out / _REPORT)
    if not (out / _RESULTS).exists():
        if taken := [name for name in ("tokens.csv", "test.csv") if (out / name).exists()]:
            raise FileExistsError(f"{out / taken[0]} is not from this command. Choose another --out.")
        return []
    try:
        return list(json.loads((out / _RESULTS).read_bytes())["directions"].values())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise FileExistsError(f"{out / _RESULTS} is not from this command. Choose another --out.") from None


def _save(probe: TokenMixtureProbe, results: dict[str, Any], out: Path, earlier: list[str]) -> list[Path]:
    saved = [probe.direction(label).save(out / folder) for label, folder in results["directions"].items()]
    saving.write_file(out / _RESULTS, as_json(results).encode())
    for name in ("tokens", "test"):
        save_table(results[name], out / f"{name}.csv", overwrite=True)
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
