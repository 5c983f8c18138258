"""`tokmix-lens compare` and `tokmix-lens reproduce`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from tokmix_lens.cli import options as shared

reproduce = typer.Typer(help="Repeat a paper's experiments.", no_args_is_help=True)
_Pairs = Annotated[
    Path | None,
    typer.Option(help="Word pairs: a file, or a folder of .txt files.", show_default="our own 23 concepts"),
]
_Tasks = Annotated[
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
    model: shared.Model = "gpt2",
    out: Annotated[Path | None, typer.Option(help="A CSV file for the whole table.")] = None,
    pairs: _Pairs = None,
    task: _Tasks = None,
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
) -> None:
    """Evaluate dictionaries of one site side by side, with their controls."""
    if out is not None and (out.is_dir() or not out.parent.is_dir() or (out.exists() and not overwrite)):
        raise FileExistsError(
            f"--out must be a new file in an existing folder, but is {out}. To replace a file, pass "
            "--overwrite."
        )
    corpus = shared.corpus_of(texts, hub, text, encoding)

    import tokmix_lens as tml
    from tokmix_lens.cli.show import load, show_comparison
    from tokmix_lens.core.spreadsheets import write_csv

    named = dict(map(_dictionary, dictionaries))
    if len(named) < len(dictionaries):
        raise ValueError("Two dictionaries have the same name. Name them, as in first=runs/a/conca.")
    words, tasks, loaded = (
        tml.read_pairs(pairs, encoding=encoding),
        _tasks(task, encoding),
        load(model, dtype, device),
    )
    named = {name: dictionary.to(loaded.device) for name, dictionary in named.items()}
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "max_length": max_length,
        "bos": bos,
        "text": text,
        "encoding": encoding,
    }
    table = tml.compare(named, loaded, corpus, pairs=words, tasks=tasks, only=only, seed=seed, **options)
    show_comparison(table)
    if out is not None:
        write_csv(out, table)


@reproduce.command()
def conca(
    corpus: Annotated[
        str,
        typer.Argument(
            help="A corpus file. The paper's is EleutherAI/the_pile_deduplicated, with --hub train."
        ),
    ],
    out: Annotated[
        Path, typer.Option(help="The folder for everything. A run that was stopped there goes on.")
    ],
    model: shared.Model = "EleutherAI/pythia-70m",
    scale: Annotated[str, typer.Option(help="'small' or 'paper'.")] = "small",
    part: Annotated[
        list[str] | None,
        typer.Option(help="tables, diagnostics, synthetic or ablation; repeatable.", show_default="all"),
    ] = None,
    setting: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Change the scale, such as width=1024."),
    ] = None,
    pairs: _Pairs = None,
    task: _Tasks = None,
    live: Annotated[
        bool, typer.Option("--live", help="Store no activations; run the model for each dictionary.")
    ] = False,
    text: shared.Field = None,
    hub: shared.Hub = None,
    encoding: shared.Encoding = "utf-8-sig",
    dtype: shared.Dtype = "float32",
) -> None:
    """The ConCA paper's tables and ablation grid."""
    source = shared.corpus_of(corpus, hub, text, encoding)

    import tokmix_lens as tml
    from tokmix_lens.cli.show import load, show_comparison
    from tokmix_lens.studies.conca_paper import PARTS, Scale

    options: dict[str, Any] = shared.parsed_settings(setting or [], Scale) | {
        "scale": scale,
        "parts": part or PARTS,
        "live": live,
        "text": text,
    }
    options |= {
        "pairs": tml.read_pairs(pairs, encoding=encoding),
        "tasks": _tasks(task, encoding),
        "encoding": encoding,
    }
    tables = tml.reproduce_conca(load(model, dtype), source, out, **options)
    for name in sorted({"comparison", "synthetic"} & tables.keys()):
        show_comparison(tables[name])
    print("\nSaved:", *(out / f"{name}.csv" for name in tables), sep="\n  ")


@reproduce.command("token-mixture")
def token_mixture(
    out: Annotated[
        Path, typer.Option(help="The folder for everything. A run that was stopped there goes on.")
    ],
    task: Annotated[
        list[str] | None,
        typer.Option(
            help="A labelled file, or the hub's sentiment, language, truthfulness or jailbreak; repeatable.",
            show_default="those four",
        ),
    ] = None,
    model: shared.Model = "gpt2",
    benign: Annotated[
        str | None, typer.Option(help="A corpus of benign prompts, which the hub's jailbreak needs.")
    ] = None,
    brain: Annotated[
        Path | None, typer.Option(help="Pereira et al.'s folder or .mat file, or an .npz file.")
    ] = None,
    ratings: Annotated[Path | None, typer.Option(help="For --brain, a CSV of word and concreteness.")] = None,
    dictionary: Annotated[str | None, typer.Option(help="A folder or RELEASE:ID to align with.")] = None,
    k: Annotated[
        list[str] | None,
        typer.Option("--k", "-k", help="A budget, or 'all'; repeatable.", show_default="the paper's six"),
    ] = None,
    site: Annotated[
        list[str] | None, typer.Option(help="A site to try; repeatable.", show_default="every block")
    ] = None,
    max_rows: Annotated[
        int | None, typer.Option(min=1, help="Subsample each task, with groups whole.")
    ] = None,
    max_length: Annotated[int, typer.Option(min=1, help="Cut texts to this many tokens.")] = 512,
    chat: Annotated[
        bool | None,
        typer.Option("--chat/--no-chat", help="Use the chat template.", show_default="if there is one"),
    ] = None,
    draws: Annotated[int, typer.Option(min=5, help="For each null.")] = 99,
    text: shared.Field = None,
    hub: shared.Hub = None,
    encoding: shared.Encoding = "utf-8-sig",
    dtype: shared.Dtype = "float32",
    device: shared.Device = None,
    seed: Annotated[int, typer.Option(min=0, help="Fixes the splits and the controls.")] = 0,
) -> None:
    """The Token-Mixture paper's experiments, in the raw basis and with both solvers."""
    import tokmix_lens as tml
    from tokmix_lens.data.hub_tasks import TASKS

    named = list(dict.fromkeys(task or TASKS))
    remote = [name for name in named if name in TASKS and not os.path.isfile(name)]
    if ("jailbreak" in remote) != (benign is not None):
        raise ValueError(
            "JailBreakV-28k has no benign rows, and the paper names no source, so that task, and no other, "
            "needs --benign CORPUS. To leave it out, list the others with --task."
        )
    if ratings is not None and brain is None:
        raise ValueError("--ratings is for the words of --brain. Pass both, or neither.")
    source = benign and shared.corpus_of(benign, hub, text, encoding)
    files = [name for name in named if name not in remote]
    stems = [Path(name).stem for name in files] + remote
    tasks = {
        stem if stems.count(stem) == 1 else name: tml.read_labelled(name, encoding=encoding)
        for name, stem in zip(files, stems, strict=False)
    }
    for name in remote:
        tasks[name] = tml.paper_task(
            name, benign=source if name == "jailbreak" else None, text=text, encoding=encoding
        )
    options: dict[str, Any] = {
        "max_rows": max_rows,
        "max_length": max_length,
        "chat": chat,
        "draws": draws,
        "seed": seed,
    }
    options["brain"] = brain and tml.read_brain(brain, ratings=ratings, encoding=encoding)
    options["dictionary"] = _dictionary(dictionary)[1] if dictionary else None
    options["sites"] = [shared.site_of(name) for name in site] if site else None
    options |= {"ks": [shared.site_of(budget) for budget in k]} if k else {}

    from tokmix_lens.cli.show import load, show_sweeps

    tables = tml.reproduce_token_mixture(load(model, dtype, device), tasks, out, **options)
    show_sweeps(tables["sweep"])
    print("\nSaved:", *(out / f"{name}.csv" for name in tables), sep="\n  ")


def _dictionary(given: str) -> tuple[str, Any]:
    import tokmix_lens as tml

    name, _, place = ("", "", given) if os.path.exists(given) else given.rpartition("=")
    if not os.path.exists(place) and ":" in place:
        return name or place, tml.from_sae_lens(*place.split(":", 1))
    dictionary = tml.from_sae_lens(place) if (Path(place) / "cfg.json").exists() else tml.load(place)
    if not isinstance(dictionary, tml.Dictionary):
        raise ValueError(
            f"{place} holds a {type(dictionary).__name__}, and wanted a dictionary. Pass what train wrote."
        )
    return name or Path(place).resolve().name, dictionary


def _tasks(given: list[str] | None, encoding: str) -> dict[str, Any] | None:
    import tokmix_lens as tml

    tasks: dict[str, Any] = {}
    for name in given or ():
        if name == "sae-probes":
            tasks |= tml.sae_probes_tasks()
        elif "+" in name and not os.path.exists(name):
            tasks[name] = tuple(tml.read_labelled(path, encoding=encoding) for path in name.split("+", 1))
        else:
            tasks[name] = tml.read_labelled(name, encoding=encoding)
    return tasks or None
