"""`tokmix-lens reproduce`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from tokmix_lens.cli import options as shared
from tokmix_lens.cli.dictionary_commands import Pairs, Tasks, dictionary_of, tasks_of, unused_name

app = typer.Typer(help="Repeat a paper's experiments.", no_args_is_help=True)


@app.command()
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
    pairs: Pairs = None,
    task: Tasks = None,
    live: Annotated[
        bool, typer.Option("--live", help="Store no activations; run the model for each dictionary.")
    ] = False,
    text: shared.Field = None,
    hub: shared.Hub = None,
    encoding: shared.Encoding = "utf-8-sig",
    dtype: shared.Dtype = "float32",
    device: shared.Device = None,
    as_json: shared.Json = False,
) -> None:
    """The ConCA paper's tables and ablation grid."""
    source = shared.corpus_of(corpus, hub, text, encoding)

    import tokmix_lens as tml
    from tokmix_lens.cli.printing import load, show_comparison
    from tokmix_lens.papers.conca_paper import PARTS, Scale

    options: dict[str, Any] = shared.parsed_settings(setting or [], Scale) | {
        "scale": scale,
        "parts": part or PARTS,
        "live": live,
        "text": text,
    }
    options |= {
        "pairs": tml.read_pairs(pairs, encoding=encoding),
        "tasks": tasks_of(task, encoding),
        "encoding": encoding,
    }
    with shared.output(as_json) as result:
        tables = tml.reproduce_conca(load(model, dtype, device), source, out, **options)
        for name in sorted({"comparison", "synthetic"} & tables.keys()):
            show_comparison(tables[name])
        result |= _report(tables, out, "The ConCA paper's experiments")


@app.command("token-mixture")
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
    model: Annotated[
        str | None,
        typer.Option(help="A Hugging Face model id, or a folder.", show_default="--dictionary's, or gpt2"),
    ] = None,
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
    as_json: shared.Json = False,
) -> None:
    """The Token-Mixture paper's experiments, in the raw basis and with both solvers."""
    import tokmix_lens as tml
    from tokmix_lens.papers.token_mixture_tasks import TASKS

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
    tasks: dict[str, Any] = {}
    for file in (name for name in named if name not in remote):
        name = unused_name(Path(os.path.abspath(file)).stem, [*tasks, *remote])
        tasks[name] = tml.read_labelled(file, encoding=encoding)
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
    options["dictionary"] = dictionary_of(dictionary)[1] if dictionary else None
    options["sites"] = [shared.site_of(name) for name in site] if site else None
    options |= {"ks": [shared.site_of(budget) for budget in k]} if k else {}

    from tokmix_lens.cli.model_choice import model_for
    from tokmix_lens.cli.printing import load, show_sweeps

    model = model_for(model, {dictionary: options["dictionary"]}) if dictionary else model or "gpt2"
    with shared.output(as_json) as result:
        tables = tml.reproduce_token_mixture(load(model, dtype, device), tasks, out, **options)
        show_sweeps(tables["sweep"])
        result |= _report(tables, out, "The Token-Mixture paper's experiments")


def _report(tables: dict[str, Any], out: Path, title: str) -> dict[str, Any]:
    """Add the page to a finished run's folder, and say what is there."""
    import tokmix_lens as tml

    shown = {name: table for name, table in tables.items() if name not in ("items", "by_seed")}
    page = tml.save_report(shown, out / "report.html", title=title)
    print(
        "\nSaved, with each table as JSON too:", page, *(out / f"{name}.csv" for name in tables), sep="\n  "
    )
    return {"report": page, **tables}
