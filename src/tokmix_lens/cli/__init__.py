"""The `tokmix-lens` command. It parses, calls the library and prints."""

import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer

from tokmix_lens.cli import dictionary_commands, direction_commands, reproduce_commands, training_commands

app = typer.Typer(
    help="Find concepts in a language model, as readable tokens or as a dictionary, and steer with them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (
    *(direction_commands.demo, direction_commands.probe, direction_commands.steer, direction_commands.export),
    *(
        training_commands.capture,
        training_commands.train,
        dictionary_commands.compare,
        dictionary_commands.browse,
    ),
):
    app.command()(_command)
app.add_typer(reproduce_commands.app, name="reproduce")

_USAGE_ERROR: Any = typer.BadParameter.__base__
_OPTIONS = (
    r"\b(text|label|group|pairs|columns|sheet|encoding|max_tokens|max_length|pack|model|benign|ratings"
    r"|objective)="
)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command. Bad input ends in one line on stderr, and exit status 1, or 2 for a wrong option."""
    words = list(sys.argv[1:] if argv is None else argv)
    for i, word in enumerate(
        words
    ):  # A shell leaves the tilde in --out=~/x, and the checks must see the real path.
        if word.startswith("--out=") or words[i - 1 : i] == ["--out"]:
            words[i] = "--out=" * word.startswith("--out=") + os.path.expanduser(word.removeprefix("--out="))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            status = app(words, prog_name="tokmix-lens", standalone_mode=False) or 0
        except _USAGE_ERROR as error:
            status = 2
            if type(error).__name__ != "NoArgsIsHelpError":  # That one has printed the help.
                print(f"error: {' '.join(error.format_message().split())} See --help.", file=sys.stderr)
        except (ValueError, OSError, MemoryError, FloatingPointError) as error:
            status = 1
            _say("error", error)
    if status == 130:
        print("Stopped. A capture, a training or a reproduction goes on if run again.", file=sys.stderr)
    raise SystemExit(status)


def _say(kind: str, message: Any) -> None:
    """On one line, with the library's arguments spelt as options."""
    line = " ".join(str(message).split()).replace("overwrite=True", "--overwrite")
    print(
        f"{kind}:", re.sub(_OPTIONS, lambda found: f"--{found[0]}".replace("_", "-"), line), file=sys.stderr
    )
