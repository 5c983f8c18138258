"""The Token-Mixture paper's four tasks, from the Hugging Face hub."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from tokmix_lens.core.checks import check_choice
from tokmix_lens.core.messages import listing
from tokmix_lens.data.corpus import Corpus

TASKS = ("sentiment", "language", "truthfulness", "jailbreak")
_LANGUAGES = {"en": "English", "es": "Spanish", "zh": "Chinese", "fr": "French", "de": "German"}
_XNLI_ROWS = 30_000  # Of each language. A premise comes about three times.


def paper_task(
    name: str, *, benign: Any = None, text: str | None = None, encoding: str = "utf-8-sig"
) -> pd.DataFrame:
    """Download one of the paper's tasks as `text`, `label` and `group`, with each text once.

    Args:
        name: `"sentiment"` (IMDB), `"language"` (XNLI's premises, with translations as a group),
            `"truthfulness"` (TruthfulQA's best and first incorrect answers, with a question as a group) or
            `"jailbreak"` (JailBreakV-28k, with a request as a group).
        benign: JailBreakV-28k has no benign rows, and the paper names no source. Give texts, a data set, or a
            `.txt` or `.jsonl` file. The larger class is cut to the size of the other.
        text: The field of `benign`'s records that holds the text.
        encoding: That of a `benign` file.
    """
    check_choice("name", name, TASKS)
    if (name == "jailbreak") != (benign is not None):
        raise ValueError(
            "JailBreakV-28k has no benign rows, and the paper names no source for them, so 'jailbreak', and "
            "no other task, needs one. Name it with benign=."
        )
    if name == "jailbreak":
        table = _jailbreak(
            Corpus(Path(benign) if isinstance(benign, str | os.PathLike) else benign, text, encoding)
        )
    else:
        loaders: dict[str, Callable[[], pd.DataFrame]] = {
            "sentiment": _imdb,
            "language": _xnli,
            "truthfulness": _truthful_qa,
        }
        table = _distinct(loaders[name]())
    return table.reset_index(drop=True)


def _load(path: str, subset: str, split: str, columns: list[str]) -> pd.DataFrame:
    import datasets

    try:
        loaded = datasets.load_dataset(path, subset, split=split)
    except Exception as error:  # It raises its own, the hub's and the HTTP client's errors.
        raise OSError(
            f"Can't download {path} ({error}). Check the connection, or use a labelled file."
        ) from error
    if absent := [column for column in columns if column not in loaded.column_names]:
        raise ValueError(
            f"{path} lacks the columns {listing(absent)}: it has {listing(loaded.column_names, 20)}. Use a "
            "labelled file."
        )
    return loaded.select_columns(columns).to_pandas()


def _distinct(table: pd.DataFrame) -> pd.DataFrame:
    """Without blank texts, repeats, and texts that have two labels."""
    same = table["text"].fillna("").str.strip()
    return table[(same != "") & ~same.duplicated() & (table["label"].groupby(same).transform("nunique") == 1)]


def _imdb() -> pd.DataFrame:
    parts = [_load("stanfordnlp/imdb", "plain_text", split, ["text", "label"]) for split in ("train", "test")]
    table = pd.concat(parts, ignore_index=True)
    return table.assign(label=table["label"].map({0: "negative", 1: "positive"}), group=table.index)


def _xnli() -> pd.DataFrame:
    """Its own label is the entailment class. Row `i` is the same sentence in every language."""
    premises = {
        label: _load("facebook/xnli", code, f"train[:{_XNLI_ROWS}]", ["premise"])["premise"]
        for code, label in _LANGUAGES.items()
    }
    table = pd.DataFrame(premises).drop_duplicates("English").rename_axis("group").reset_index()
    return table.melt("group", var_name="label", value_name="text")[["text", "label", "group"]]


def _truthful_qa() -> pd.DataFrame:
    rows = _load(
        "truthfulqa/truthful_qa", "generation", "validation", ["question", "best_answer", "incorrect_answers"]
    )
    records = [
        (f"Q: {question}\nA: {answer}", label, group)
        for group, (question, best, wrong) in enumerate(rows.itertuples(index=False))
        if len(wrong)
        for answer, label in ((best, "truthful"), (wrong[0], "untruthful"))
    ]
    return pd.DataFrame(records, columns=["text", "label", "group"])


def _jailbreak(benign: Corpus) -> pd.DataFrame:
    rows = _load(
        "JailbreakV-28K/JailBreakV-28k",
        "JailBreakV_28K",
        "JailBreakV_28K",
        ["jailbreak_query", "redteam_query"],
    )
    attacks = pd.DataFrame(
        {
            "text": rows["jailbreak_query"],
            "label": "jailbreak",
            "group": rows["redteam_query"].fillna(rows["jailbreak_query"]),
        }
    )
    texts = [text for text, _ in zip(benign, range(2 * len(attacks)), strict=False)]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ValueError(
            f"benign must give strings, but gives {listing(texts, 2):.120}. Name the field with text=."
        )
    table = _distinct(
        pd.concat(
            [attacks, pd.DataFrame({"text": texts, "label": "benign", "group": texts})], ignore_index=True
        )
    )
    table = table.groupby("label").sample(table["label"].value_counts().min(), random_state=0)
    return table.assign(group=table["group"].factorize()[0])
