"""Options that several commands share. Nothing here imports torch, so `--help` is quick."""

import ast
import dataclasses
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

Model = Annotated[str, typer.Option(help="A Hugging Face model id, or a folder.")]
OwnModel = Annotated[
    str | None, typer.Option(help="A model id or folder.", show_default="the one that it was made on")
]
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
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else, on stdout.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result in --out.")]


@contextmanager
def output(as_json: bool) -> Iterator[dict[str, Any]]:
    """Gives a dict for the results. With `as_json` they are printed in place of the command's text."""
    result: dict[str, Any] = {}
    with redirect_stdout(io.StringIO()) if as_json else nullcontext():
        yield result
    if as_json and result:
        from tokmix_lens.core import table_files

        print(table_files.as_json(result))


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Keep a folder for this command, so that two runs can't mix their files. If unused, it is not left."""
    from tokmix_lens.core import locks

    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, and a folder is wanted. Choose another --out.")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with locks.for_job(folder):
            yield
    finally:
        with suppress(OSError):
            for path in made:
                path.rmdir()


def check_empty(folder: Path, overwrite: bool) -> None:
    """Refuse a folder that holds anything, unless `--overwrite` was given."""
    from tokmix_lens.core import locks

    if not overwrite and locks.contents(folder):
        raise FileExistsError(f"{folder} is not empty. Choose another --out, or pass --overwrite.")


def site_of(name: str) -> int | str:
    """A site as typed: a block's number, or a name."""
    return int(name) if re.fullmatch(r"-?\d+", name) else name


def parsed_settings(settings: list[str], kind: Any) -> dict[str, Any]:
    """The values of `--set NAME=VALUE`, for fields of this dataclass."""
    known, values = [field.name for field in dataclasses.fields(kind)], {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if name.replace("-", "_") not in known:
            raise ValueError(
                f"--set wants NAME=VALUE, but got {setting!r}. The names are {', '.join(known)}."
            )
        try:
            values[name.replace("-", "_")] = ast.literal_eval(value.capitalize())
        except (ValueError, SyntaxError):
            values[name.replace("-", "_")] = value
    return values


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
