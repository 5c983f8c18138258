"""The Token-Mixture paper's four tasks, from the Hugging Face hub."""

import os
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from tokmix_lens.core.checks import check_choice
from tokmix_lens.core.messages import argument, listing
from tokmix_lens.data.corpus import Corpus
from tokmix_lens.data.tasks import without_repeats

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
            f"no other task, needs one. Name it with {argument('benign')}."
        )
    if name == "jailbreak":
        source = Path(benign) if isinstance(benign, str | os.PathLike) else benign
        table = _jailbreak(Corpus(source, text, encoding))
    else:
        loaders = {"sentiment": _imdb, "language": _xnli, "truthfulness": _truthful_qa}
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
    return without_repeats(table[table["text"].fillna("").str.strip() != ""])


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
    columns = ["question", "best_answer", "incorrect_answers"]
    rows = _load("truthfulqa/truthful_qa", "generation", "validation", columns)
    records = [
        (f"Q: {question}\nA: {answer}", label, group)
        for group, (question, best, wrong) in enumerate(rows.itertuples(index=False))
        if len(wrong)
        for answer, label in ((best, "truthful"), (wrong[0], "untruthful"))
    ]
    return pd.DataFrame(records, columns=["text", "label", "group"])


def _jailbreak(benign: Corpus) -> pd.DataFrame:
    columns = ["jailbreak_query", "redteam_query"]
    rows = _load("JailbreakV-28K/JailBreakV-28k", "JailBreakV_28K", "JailBreakV_28K", columns)
    requests = rows["redteam_query"].fillna(rows["jailbreak_query"])
    attacks = pd.DataFrame({"text": rows["jailbreak_query"], "label": "jailbreak", "group": requests})
    texts = list(islice(benign, 2 * len(attacks)))
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ValueError(
            f"benign must give strings, but gives {listing(texts, 2):.120}. Name the field with "
            f"{argument('text')}."
        )
    harmless = pd.DataFrame({"text": texts, "label": "benign", "group": texts})
    table = _distinct(pd.concat([attacks, harmless], ignore_index=True))
    table = table.groupby("label").sample(table["label"].value_counts().min(), random_state=0)
    return table.assign(group=table["group"].factorize()[0])
