"""Read documents one at a time from a list, a text or JSONL file, or a Hugging Face data set."""

import copy
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from tokmix_lens.core.messages import argument, listing
from tokmix_lens.data.text_files import JSON_SUFFIXES, TEXT_SUFFIXES, TextPath

_USUAL_NAMES = ("content", "sentence", "prompt", "statement", "document", "messages", "input_ids", "tokens")


class Corpus:
    """Documents in a fixed order. Nothing is read before it is needed.

    Args:
        source: A file, or any iterable of texts or of records, as a data set is.
        text: The field of a record that holds its text.
        encoding: The file's encoding.
    """

    def __init__(self, source: os.PathLike[str] | Iterable[Any], text: str | None, encoding: str) -> None:
        self.source = TextPath(_checked_file(source), encoding) if isinstance(source, os.PathLike) else source
        self._text, self._skip = text, 0
        self.repeatable = not isinstance(source, Iterator)
        self.local = isinstance(source, os.PathLike) or hasattr(source, "__len__")
        """Whether reading it through once is cheap."""

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.source, TextPath):
            located = _documents(self.source)
        else:
            located = ((f"Record {number}", item) for number, item in enumerate(self.source))
        field = None
        for where, item in islice(located, self._skip, None):
            if isinstance(item, Mapping):
                field = field if field in item else self._find_field(item, field, where)
                item = item[field]
            yield item.tolist() if hasattr(item, "tolist") else item

    def digest(self) -> str | None:
        """A hash of the first 250 million characters, if reading them is cheap."""
        if not self.local:
            return None
        found, size = hashlib.sha256(), 0
        for item in self:
            found.update(spelt := ascii(item).encode())
            if (size := size + len(spelt)) > 250_000_000:
                break
        return found.hexdigest()

    def after(self, n: int) -> "Corpus":
        """Without the first `n` documents."""
        rest = copy.copy(self)
        rest._skip += n
        return rest

    def _find_field(self, record: Mapping[str, Any], earlier: str | None, where: str) -> str:
        named = earlier or self._text
        for names in [(named.strip().casefold(),)] if named else [("text",), _USUAL_NAMES]:
            if found := [name for name in record if str(name).strip().casefold() in names]:
                break
        if len(found) != 1:
            raise ValueError(
                f"{where} needs one field {f'called {named!r}' if named else 'that holds the text'}, and its "
                f"fields are {listing(record, 20) or 'none'}. Name the right one with {argument('text')}."
            )
        return found[0]


def _checked_file(source: os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if not os.path.isfile(path):
        raise FileNotFoundError(
            f"There is no file {str(path)!r:.200}. Pass a corpus file, or a list of texts."
        )
    if path.suffix.lower() not in JSON_SUFFIXES + TEXT_SUFFIXES:
        raise ValueError(
            f"{path} must be a .jsonl or a .txt file, with one document on each line. For a table, pass its "
            "text column; for a compressed file, unpack it."
        )
    return path


def _documents(file: TextPath) -> Iterator[tuple[str, Any]]:
    """Each line that is not empty, with its place for a message."""
    is_json = file.path.suffix.lower() in JSON_SUFFIXES
    for number, line in enumerate(file.lines(), 1):
        if (line := line.removeprefix("\ufeff")).strip():
            where = f"{file.path}, line {number}"
            yield where, _parsed(line, where) if is_json else line.rstrip("\n")


def _parsed(line: str, where: str) -> Any:
    try:
        item = json.loads(line)
    except ValueError as error:
        raise ValueError(f"{where} is not JSON ({error}). Put one whole record on each line.") from error
    first = item[0] if isinstance(item, list) and item else None
    holds_several = isinstance(first, str) or (isinstance(first, dict) and "role" not in first)
    if holds_several or not isinstance(item, str | dict | list):
        raise ValueError(
            f"{where} must hold one record, but holds {line.strip()!r:.60}. Put each on its own line."
        )
    return item
