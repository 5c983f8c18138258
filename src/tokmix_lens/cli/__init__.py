"""The `tokmix-lens` command. It parses, calls the library and prints."""

import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tokmix_lens.cli import options as shared
from tokmix_lens.cli import studies, training

app = typer.Typer(
    help="Find concepts in a language model, as readable tokens or as a dictionary, and steer with them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(model: shared.Model = "gpt2") -> None:
    """Fit a ten-token sentiment direction, and steer with it."""
    from tokmix_lens.cli.demo import run_demo

    run_demo(model)


@app.command()
def probe(
    file: Annotated[Path, typer.Argument(help="A CSV or TSV file with a text and a label column.")],
    model: shared.Model = "gpt2",
    out: Annotated[
        Path | None, typer.Option(help="Where to save.", show_default="FILE's name + -directions")
    ] = None,
    k: Annotated[int, typer.Option("--k", "-k", min=1, help="The most tokens to use.")] = 10,
    site: Annotated[
        list[str] | None, typer.Option(help="A site to try; repeatable.", show_default="every block")
    ] = None,
    text: Annotated[str | None, typer.Option(help="The text column.")] = None,
    label: Annotated[str | None, typer.Option(help="The label column.")] = None,
    group: Annotated[str | None, typer.Option(help="A column whose equal values stay in one split.")] = None,
    encoding: shared.Encoding = "utf-8-sig",
    pool: Annotated[str, typer.Option(help="Read the 'last' token or the 'mean' of all.")] = "last",
    chat: Annotated[bool, typer.Option("--chat", help="Put texts in the model's chat template.")] = False,
    max_length: Annotated[int | None, typer.Option(min=1, help="Cut texts to this many tokens.")] = None,
    prompt: Annotated[list[str] | None, typer.Option(help="A prompt to continue; repeatable.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Fixes the split and the sampling.")] = 0,
    overwrite: shared.Overwrite = False,
) -> None:
    """Fit a direction for each class in your file, steer with them, and save them."""
    from tokmix_lens.data.labelled import read_labelled

    data = read_labelled(file, text=text, label=label, group=group, encoding=encoding)

    from tokmix_lens.cli.probe import run_probe

    sites = [shared.site_of(name) for name in site or ()]
    options = {"k": k, "sites": sites or None, "pool": pool, "max_length": max_length}
    run_probe(data, model, out or Path(f"{file.stem}-directions"), prompt, overwrite, chat, seed, options)


app.command()(training.capture)
app.command()(training.train)
app.command()(studies.compare)
app.add_typer(studies.reproduce, name="reproduce")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command. Bad input ends in one line on stderr and exit status 1."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            app(argv, prog_name="tokmix-lens")
        except SystemExit as stop:
            if stop.code == 130:
                print(
                    "Stopped. A capture, a training or a reproduction goes on if run again.", file=sys.stderr
                )
            raise
        except (ValueError, OSError, MemoryError, FloatingPointError) as error:
            message = " ".join(str(error).split()).replace("overwrite=True", "--overwrite")
            names = r"\b(text|label|group|encoding|max_tokens|max_length|pack)="
            message = re.sub(names, lambda found: f"--{found[0]}".replace("_", "-"), message)
            print(f"error: {message}", file=sys.stderr)
            raise SystemExit(1) from None
