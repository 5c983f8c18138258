"""What each object shows when it ends a notebook cell."""

from typing import Any

import pandas as pd

from tokmix_lens.activations.rows import Activations
from tokmix_lens.core.checks import size_text
from tokmix_lens.core.views import View, fragment, place, shade
from tokmix_lens.dictionaries.dictionary import Dictionary
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.steering.direction import Direction

_TOKENS_SHOWN = 25


def summary(thing: Any) -> View:
    """The view of a probe, a direction, a dictionary, activations or a comparison."""
    views: dict[type, Any] = {
        TokenMixtureProbe: _probe,
        Direction: _direction,
        Dictionary: _dictionary,
        Activations: _activations,
    }
    return View(next((view for kind, view in views.items() if isinstance(thing, kind)), _comparison)(thing))


def chips(tokens: pd.DataFrame, by: str = "weight", largest: float | None = None) -> dict[str, Any]:
    """Tokens as the template wants them, shaded by one column."""
    largest = largest or tokens[by].abs().max()
    shown = tokens[:_TOKENS_SHOWN].to_dict("records")
    for row in shown:
        bare = row["token"].lstrip(" ")
        row |= {
            "token": "\u2423" * (len(row["token"]) - len(bare)) + bare,
            "colour": shade(0.2 * (1 if row[by] > 0 else -1) + 0.8 * row[by] / largest),
        }
    return {"shown": shown, "more": len(tokens) - len(shown)}


def _probe(probe: TokenMixtureProbe) -> Any:
    if not hasattr(probe, "tokens_"):
        return fragment(
            "facts", "Token-Mixture probe, not yet fitted", {"k": probe.k, "solver": probe.solver}
        )
    best, largest = probe.tokens_.drop_duplicates("token_id"), probe.tokens_["importance"].max()
    classes = [
        (label, chips(best[[each == label for each in best["label"]]], "importance", largest))
        for label in probe.classes_
    ]
    report = probe.report_.to_dict("records") if hasattr(probe, "report_") else []
    where = f" in {place(probe.origin_, probe.site_)}" if probe.origin_ else ""
    return fragment(
        "probe",
        f"{probe.n_tokens_:,} tokens{where}",
        classes,
        report,
        probe.chance_notice(),
        getattr(probe, "n_joined_", 0),
    )


def _direction(direction: Direction) -> Any:
    name = f" {direction.name!r}" if direction.name else ""
    title = f"Direction{name}: {place(direction.origin, direction.site)}"
    note, sides = f"Width {len(direction.vector):,}, length {direction.vector.norm():.3g}.", []
    if (tokens := direction.tokens) is None:
        note += " decompose(direction, head) names it in tokens."
    else:
        largest = tokens["weight"].abs().max()
        sides = [
            (side, chips(tokens[sign * tokens["weight"] > 0], largest=largest))
            for side, sign in (("toward", 1), ("away from", -1))
        ]
    if direction.explained is not None:
        note += f" These tokens rebuild {direction.explained:.1%} of the vector"
        note += (
            "." if direction.chance is None else f"; as many rebuild {direction.chance:.1%} of a random one."
        )
    return fragment("direction", title, sides, note)


def _dictionary(dictionary: Dictionary) -> Any:
    facts = {
        "Codes": f"{dictionary.n_codes:,}, {'sparse' if dictionary.sparse else 'dense'}, in a stream of "
        f"width {dictionary.d_model:,}"
    }
    if (config := getattr(dictionary, "config", None)) is not None:
        facts["Variant"] = config.describe()
    history = getattr(dictionary, "history", None)
    if history is not None and len(history):
        last = history.iloc[-1]
        facts["Training"] = f"{int(last['step']):,} steps, {int(last['rows']):,} rows" + (
            "" if getattr(dictionary, "finished", True) else ", not finished"
        )
        facts["Held out"] = f"{last['fvu']:.3%} of the variance unexplained" + (
            f", {last['l0']:.1f} codes on" if "l0" in last else ""
        )
    note = "Reconstruction does not show that codes are concepts. See compare, and show_concept."
    return fragment(
        "facts", f"{type(dictionary).__name__}: {place(dictionary.origin, dictionary.site)}", facts, note
    )


def _activations(acts: Activations) -> Any:
    kind = {"tokens": "one for each token", "last": "each text's last token", "mean": "each text's mean"}[
        acts.pool
    ]
    facts = {
        "Rows": f"{len(acts):,} of width {acts.shape[1]:,}: {kind}",
        "Size": size_text(4 * len(acts) * acts.shape[1]),
    }
    facts["Kept"] = f"on disk, in {acts.path.name}" if hasattr(acts, "path") else "in memory"
    facts["Read with"] = ", ".join(f"{name}={value!r}" for name, value in acts.tokenisation.items())
    facts["Weights"] = f"{acts.origin.processing}, {acts.origin.dtype}"
    if acts.n_truncated:
        facts["Cut short"] = f"{acts.n_truncated:,} texts"
    if hooks := acts.origin.data.get("hooks"):
        facts["With hooks"] = ", ".join(hooks)
    return fragment("facts", f"Activations: {place(acts.origin, acts.site)}", facts)


def _comparison(table: pd.DataFrame) -> Any:
    table = pd.DataFrame(table).fillna({"verdict": ""})
    names = (table["verdict"] == "control").groupby(table["dictionary"], sort=False).any()
    rows = []
    for metric, own in table.groupby("metric", sort=False):
        cells = {row["dictionary"]: row for row in own.to_dict("records")}
        for cell in cells.values():
            styles = {"beats": "good", "worse": "bad", "control": "faint"}
            cell["style"] = styles.get(cell["verdict"].partition(" ")[0], "")
        rows.append((metric, own["unit"].iloc[0], [cells.get(name) for name in names.index]))
    return fragment("comparison", list(names.items()), rows)
