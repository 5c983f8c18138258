"""Options that several commands share, and how their values are parsed."""

import ast
import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

Model = Annotated[str, Option(help="A Hugging Face model id, or a folder.")]
OwnModel = Annotated[
    str | None, Option(help="A model id or folder.", show_default="the one that it was made on")
]
Dtype = Annotated[str, Option(help="The model's dtype: float32, bfloat16 or float16.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1.", show_default="CUDA if there is one")]
Encoding = Annotated[str, Option(help="The file's encoding.")]
Field = Annotated[str | None, Option(help="The field of each record that holds its text.")]
Hub = Annotated[
    str | None,
    Option(metavar="[SUBSET:]SPLIT", help="Stream this split, taking the corpus as a data set id."),
]
MaxLength = Annotated[int | None, Option(min=1, help="The most tokens in a window.")]
MaxTokens = Annotated[int | None, Option(min=1, help="Stop reading the corpus after this many tokens.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else, on stdout.")]
"""Read by `Command`, and not by the function that it runs."""
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result in --out.")]
Sites = Annotated[list[str] | None, Option(help="A site to try; repeatable.", show_default="every block")]
Seed = Annotated[int, Option(min=0, help="Fixes the splits and the controls.")]
Pairs = Annotated[
    Path | None,
    Option(help="Word pairs: a file, or a folder of .txt files.", show_default="our own 23 concepts"),
]
Tasks = Annotated[
    list[str] | None,
    Option(
        help="A labelled file, TRAIN+TEST for a shifted task, or 'sae-probes'; repeatable.",
        show_default="our own sentiment sentences",
    ),
]


def site_of(name: str) -> int | str:
    """A site as typed: a block's number, or a name."""
    return int(name) if re.fullmatch(r"-?\d+", name) else name


def parsed_settings(settings: list[str], kind: Any) -> dict[str, Any]:
    """The values of `--set NAME=VALUE`, for fields of this dataclass."""
    known = [field.name for field in dataclasses.fields(kind)]
    values = {}
    for setting in settings:
        typed, _, value = setting.partition("=")
        name = typed.replace("-", "_")
        if name not in known:
            raise ValueError(
                f"--set wants NAME=VALUE, but got {setting!r}. The names are {', '.join(known)}."
            )
        try:
            values[name] = ast.literal_eval(value.capitalize())
        except (ValueError, SyntaxError):
            values[name] = value
    return values
