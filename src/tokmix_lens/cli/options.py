"""Options that several commands share. Nothing here imports torch, so `--help` is quick."""

import re
from typing import Annotated

import typer

Model = Annotated[str, typer.Option(help="A Hugging Face model id, or a folder.")]
Dtype = Annotated[str, typer.Option(help="The model's dtype: float32, bfloat16 or float16.")]
Device = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1.", show_default="CUDA if there is one")
]
Encoding = Annotated[str, typer.Option(help="The file's encoding.")]
Field = Annotated[str | None, typer.Option(help="The field of each record that holds its text.")]
Hub = Annotated[
    str | None,
    typer.Option(metavar="[SUBSET:]SPLIT", help="Stream this split, taking the corpus as a data set id."),
]
MaxLength = Annotated[int | None, typer.Option(min=1, help="The most tokens in a window.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="Stop reading the corpus after this many tokens.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result in --out.")]


def site_of(name: str) -> int | str:
    """A site as typed: a block's number, or a name."""
    return int(name) if re.fullmatch(r"-?\d+", name) else name
