"""`tokmix-lens compare` and `browse`."""

import itertools
import os
from collections.abc import Container
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from tokmix_lens.cli import options as shared

Pairs = Annotated[
    Path | None,
    typer.Option(help="Word pairs: a file, or a folder of .txt files.", show_default="our own 23 concepts"),
]
Tasks = Annotated[
    list[str] | None,
    typer.Option(
        help="A labelled file, TRAIN+TEST for a shifted task, or 'sae-probes'; repeatable.",
        show_default="our own sentiment sentences",
    ),
]


def compare(
    dictionaries: Annotated[
        list[str],
        typer.Argument(help="Folders of ours or of SAE-Lens's, or RELEASE:ID; each may start with NAME=."),
    ],
    texts: Annotated[str, typer.Option(help="A corpus file that none was trained on.")],
    model: shared.OwnModel = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A folder for the report and the table, or one .csv, .json or .html file."),
    ] = None,
    pairs: Pairs = None,
    task: Tasks = None,
    only: Annotated[
        list[str] | None, typer.Option(help="An evaluation to run, such as mpc; repeatable.")
    ] = None,
    max_tokens: shared.MaxTokens = 10_000,
    max_length: shared.MaxLength = None,
    bos: Annotated[
        bool | None,
        typer.Option(
            "--bos/--no-bos", help="Start texts with BOS.", show_default="as the dictionaries were made"
        ),
    ] = None,
    text: shared.Field = None,
    hub: shared.Hub = None,
    encoding: shared.Encoding = "utf-8-sig",
    dtype: shared.Dtype = "float32",
    device: shared.Device = None,
    seed: Annotated[int, typer.Option(min=0, help="Fixes the splits and the controls.")] = 0,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Evaluate dictionaries of one site side by side, with their controls."""
    files = _files(out, overwrite)
    corpus = shared.corpus_of(texts, hub, text, encoding)

    import tokmix_lens as tml
    from tokmix_lens.cli.model_choice import model_for
    from tokmix_lens.cli.printing import load, show_comparison
    from tokmix_lens.core.views import check_page

    if len(files) > 1:
        files[0].parent.mkdir(parents=True, exist_ok=True)
    for page in (file for file in files if file.suffix.lower() == ".html"):
        check_page(page)
    named = dict(map(dictionary_of, dictionaries))
    if len(named) < len(dictionaries):
        raise ValueError("Two dictionaries have the same name. Name them, as in first=runs/a/conca.")
    words, tasks, loaded = (
        tml.read_pairs(pairs, encoding=encoding),
        tasks_of(task, encoding),
        load(model_for(model, named), dtype, device),
    )
    named = {name: dictionary.to(loaded.device) for name, dictionary in named.items()}
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "max_length": max_length,
        "bos": bos,
        "text": text,
        "encoding": encoding,
    }
    with shared.output(as_json) as result:
        table = tml.compare(named, loaded, corpus, pairs=words, tasks=tasks, only=only, seed=seed, **options)
        show_comparison(table)
        with shared.holding(files[0].parent) if len(files) > 1 else nullcontext():
            for file in _files(out, overwrite):  # Checked again, as another run may have finished first.
                if file.suffix.lower() == ".html":
                    tml.save_report({"comparison": table}, file, title="Dictionaries compared")
                else:
                    tml.save_table(table, file, overwrite=overwrite)
                print(f"Saved {file}")
        result |= {"comparison": table, "files": files}


def _files(out: Path | None, overwrite: bool) -> list[Path]:
    """What `compare` will write, checked before any work."""
    if out is None:
        return []
    is_file = out.suffix.lower() in (".csv", ".json", ".html")
    files = (
        [out] if is_file else [out / name for name in ("report.html", "comparison.csv", "comparison.json")]
    )
    if out.is_dir() if is_file else out.is_file():
        raise FileExistsError(f"--out must be a folder, or a .csv, .json or .html file, but is {out}.")
    if is_file and not out.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {out.parent}. Make it, or choose another --out.")
    if not overwrite and (taken := [file for file in files if file.exists()]):
        raise FileExistsError(f"{taken[0]} exists. Choose another --out, or pass --overwrite.")
    return files


def browse(
    dictionary: Annotated[
        str, typer.Argument(help="A folder of ours or of SAE-Lens's, a Hub id, or RELEASE:ID.")
    ],
    texts: Annotated[
        str, typer.Option(help="A corpus file, or a store of every token's row. The page quotes it.")
    ],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("concepts.html"),
    model: shared.OwnModel = None,
    sae: Annotated[
        str | None, typer.Option(help="Another dictionary, whose nearest features to name.")
    ] = None,
    code: Annotated[
        list[int] | None, typer.Option(help="A code to show; repeatable.", show_default="all")
    ] = None,
    max_tokens: shared.MaxTokens = 100_000,
    text: shared.Field = None,
    hub: shared.Hub = None,
    encoding: shared.Encoding = "utf-8-sig",
    dtype: shared.Dtype = "float32",
    device: shared.Device = None,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Write a searchable page of a dictionary's codes, with their tokens and top contexts."""
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists. Choose another --out, or pass --overwrite.")
    is_store = Path(texts).is_dir() and hub is None
    corpus = None if is_store else shared.corpus_of(texts, hub, text, encoding)

    import tokmix_lens as tml
    from tokmix_lens.cli.model_choice import model_for
    from tokmix_lens.cli.printing import load
    from tokmix_lens.core.views import check_page

    check_page(out)
    with shared.output(as_json) as result:
        own, other = dictionary_of(dictionary)[1], dictionary_of(sae)[1] if sae else None
        loaded = load(model_for(model, {dictionary: own}), dtype, device)
        reading: dict[str, Any] = {"like": own, "max_tokens": max_tokens, "text": text, "encoding": encoding}
        acts = tml.load(texts) if is_store else tml.stream(loaded, corpus, **reading)
        if is_store and not isinstance(acts, tml.Activations):
            raise ValueError(
                f"--texts must be a corpus file or a store, but {texts} holds a {type(acts).__name__}."
            )
        result["path"] = tml.save_browser(loaded, own.to(loaded.device), acts, out, codes=code, sae=other)
        print(f"Saved {out}")


def dictionary_of(given: str) -> tuple[str, Any]:
    """The name and the dictionary that an argument stands for."""
    import tokmix_lens as tml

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
    import tokmix_lens as tml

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
