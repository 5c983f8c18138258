"""Open the corpora, dictionaries and tasks that arguments name."""

import itertools
import os
from collections.abc import Container
from pathlib import Path
from typing import Any

import tokmix_lens as tml


def corpus_of(name: str, hub: str | None, text: str | None, encoding: str) -> Any:
    """The corpus, looked at before the model is loaded so that a mistake costs no wait."""
    from tokmix_lens.data.corpus import Corpus

    source: Any = Path(name)
    if hub is not None:
        import datasets

        subset, _, split = hub.rpartition(":")
        source = datasets.load_dataset(name, subset or None, split=split, streaming=True)
    next(iter(Corpus(source, text, encoding)), None)
    return source


def dictionary_of(given: str) -> tuple[str, Any]:
    """The name and the dictionary that an argument stands for."""
    name, _, place = ("", "", given) if os.path.exists(given) else given.rpartition("=")
    if not os.path.exists(place) and ":" in place:
        return name or place, tml.from_sae_lens(*place.split(":", 1))
    theirs = (Path(place) / "cfg.json").exists() and not (Path(place) / "tokmix.json").exists()
    dictionary = tml.from_sae_lens(place) if theirs else tml.load(place)
    if not isinstance(dictionary, tml.Dictionary):
        raise ValueError(
            f"{place} holds a {type(dictionary).__name__}, and wanted a dictionary. Pass what train wrote."
        )
    return name or Path(place).resolve().name, dictionary


def tasks_of(given: list[str] | None, encoding: str) -> dict[str, Any] | None:
    """The tasks that `--task` names."""
    tasks: dict[str, Any] = {}
    for name in dict.fromkeys(given or ()):
        if name == "sae-probes":
            tasks |= tml.sae_probes_tasks()
            continue
        paths = name.split("+", 1) if "+" in name and not os.path.exists(name) else [name]
        tables = tuple(tml.read_labelled(path, encoding=encoding) for path in paths)
        shown = "+".join(Path(os.path.abspath(path)).name for path in paths)
        tasks[unused_name(shown, tasks)] = tables if len(tables) > 1 else tables[0]
    return tasks or None


def unused_name(name: str, taken: Container[str]) -> str:
    """A task's name, numbered if need be. Results get shared, so a file's folder is no part of it."""
    numbered = (f"{name} {number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)
