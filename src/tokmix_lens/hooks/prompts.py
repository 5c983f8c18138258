"""Turn texts and conversations into token ids, the same way for every host."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokmix_lens.core import limits
from tokmix_lens.core.checks import check_count, is_integer, listing
from tokmix_lens.hooks.batches import Tokens
from tokmix_lens.hooks.hosts.base import Host

Texts = Any
"""A string, or any sequence of strings, of conversations or of token-id lists; also ids with their mask."""

_MARK = "\ue000"
_SHORTEST_TURN = 8


class Encoded(NamedTuple):
    """Unpadded token ids, a row for each text."""

    rows: list[list[int]]
    n_truncated: int
    settings: dict[str, Any]


def first_token(tokenizer: Any) -> int:
    """BOS. A tokenizer without one starts with EOS, as TransformerLens does."""
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id):
        if token is not None:
            return token
    return 0


def as_list(texts: Texts) -> list[Any]:
    """One item for each text."""
    if isinstance(texts, Mapping) and {"input_ids", "attention_mask"} <= set(texts):
        texts = Tokens(
            *(torch.atleast_2d(torch.as_tensor(texts[key])) for key in ("input_ids", "attention_mask"))
        )
    if isinstance(texts, Tokens):
        return [ids[mask.bool()].tolist() for ids, mask in zip(*texts, strict=True)]
    if isinstance(texts, str):
        return [texts]
    if (
        isinstance(texts, Mapping | set | bytes)
        or hasattr(texts, "columns")
        or not hasattr(texts, "__iter__")
    ):
        raise TypeError(
            f"texts must be a string or a list or column of them, but is a {type(texts).__name__}."
        )
    items = list(texts.tolist() if hasattr(texts, "tolist") else texts)
    if not items:
        raise ValueError("texts is empty. Pass at least one text.")
    one_row = isinstance(items[0], Mapping) or (isinstance(texts, Tensor) and texts.ndim == 1)
    return [items] if one_row else [item.tolist() if hasattr(item, "tolist") else item for item in items]


def checked_items(host: Host, texts: Texts) -> list[Any]:
    """`as_list`, refusing an array of ids that looks padded."""
    items = as_list(texts)
    if getattr(texts, "ndim", None) == 2 and all(map(_is_ids, items)):
        _refuse_padding(items, host.pad_id)
    return items


def length_limit(host: Host, max_length: int | None) -> int | None:
    """`max_length`, checked, or else the model's context."""
    limit = host.n_ctx if max_length is None else check_count("max_length", max_length)
    if limit and host.n_ctx and limit > host.n_ctx:
        raise ValueError(
            f"max_length is {limit}, but the model's context holds {host.n_ctx} tokens. Lower it."
        )
    return limit


def encode(host: Host, texts: Texts, *, chat: bool, bos: bool, max_length: int | None) -> Encoded:
    """Token ids for each text, cut to `max_length` or to the model's context, with a warning if any was."""
    items, limit = checked_items(host, texts), length_limit(host, max_length)
    encoded = encode_items(host, items, range(len(items)), chat, bos, limit)
    warn_truncated(encoded.n_truncated, len(items), limit)
    return encoded


def encode_items(
    host: Host, items: list[Any], numbers: Sequence[int], chat: bool, bos: bool, limit: int | None
) -> Encoded:
    """Token ids for some of a call's texts. Messages name them by their `numbers`."""
    if blank := [i for i, item in zip(numbers, items, strict=True) if is_blank(item)]:
        raise ValueError(
            f"Every text needs some content, but rows {listing(blank)} are empty or missing. Fill them in, "
            "or drop them with their labels."
        )
    if all(map(_is_ids, items)):
        full = [list(item) for item in items]
        rows, settings = [row[:limit] for row in full], {}
        if chat:
            raise ValueError("chat=True needs texts, but these are token ids. Pass the texts, or drop chat=.")
    else:
        writer = _Writer(host, bos)
        items = [writer.prepare(item, row, chat) for row, item in zip(numbers, items, strict=True)]
        full = writer.ids(items)
        rows = [
            writer.cut(i, r, limit) if limit and len(r) > limit else r
            for i, r in zip(items, full, strict=True)
        ]
        settings = {"chat": any(map(writer.is_chat, items))}

    n_vocab = host.n_vocab
    if outside := [
        i for i, row in zip(numbers, rows, strict=True) if not row or min(row) < 0 or max(row) >= n_vocab
    ]:
        raise ValueError(
            f"Rows {listing(outside)} have no tokens, or ids outside the model's 0 to {n_vocab - 1}. "
            "Check that the tokenizer belongs to this model."
        )
    return Encoded(rows, sum(len(row) < len(whole) for row, whole in zip(rows, full, strict=True)), settings)


def warn_truncated(n_cut: int, n_texts: int, limit: int | None) -> None:
    """Say how many texts were cut, if any were."""
    if n_cut:
        warnings.warn(f"{n_cut} of {n_texts} texts were truncated to {limit} tokens.", stacklevel=4)


def _is_ids(item: Any) -> bool:
    return isinstance(item, list | tuple) and all(map(is_integer, item))


def _refuse_padding(rows: list[list[int]], pad_id: int | None) -> None:
    """Padding can't be told from real tokens by id, so rows that look padded need their mask."""
    for edge in (slice(-1, None), slice(0, 2), slice(0, 1)):
        padded = [i for i, row in enumerate(rows) if set(row[edge]) == {pad_id}]
        if 0 < len(padded) < len(rows):
            raise ValueError(
                f"Rows {listing(padded)} of these ids look padded, and there is no mask. Pass the texts, or "
                "{'input_ids': ..., 'attention_mask': ...}; if every id is real, pass ids.tolist()."
            )


def is_blank(item: Any) -> bool:
    """Whether a text or a conversation has no content."""
    if isinstance(item, list | tuple):
        return all(isinstance(m, Mapping) and is_blank(m.get("content")) for m in item)
    return not item.strip(" ") if isinstance(item, str) else item is None or str(item) in ("nan", "<NA>")


class _Writer:
    """Tokenises strings and conversations with one tokenizer, whatever its own BOS and padding settings."""

    def __init__(self, host: Host, bos: bool) -> None:
        self.tokenizer, self.name, self.bos = host.tokenizer, host.name, bos
        if self.tokenizer is None:
            raise ValueError(
                f"No tokenizer was found for {host.name}. Give one with attach(model, tokenizer=...), "
                "or pass token ids."
            )
        self.frame = self._read_frame()

    def _read_frame(self) -> tuple[str, str] | None:
        """How the chat template opens and ends, if there is one."""
        if not self.tokenizer.chat_template:
            return None
        before, _, after = self._render([{"role": "user", "content": _MARK}]).partition(_MARK)
        # The opening goes on to a role or a system prompt, which other conversations need not share.
        opening = [
            token for token in self.tokenizer.get_added_vocab() if token.strip() and before.startswith(token)
        ]
        return max(opening, key=len, default=before), after

    def prepare(self, item: Any, row: int, chat: bool) -> Any:
        """A string to tokenise as it stands, or a conversation."""
        if isinstance(item, str):
            if not chat or self.is_chat(item):
                return item
            item = [{"role": "user", "content": item}]
        if not isinstance(item, list | tuple) or not all(
            isinstance(m, Mapping) and "role" in m and isinstance(m.get("content"), str) for m in item
        ):
            raise TypeError(
                f"Row {row} must be a string, or a list of messages with a 'role' and a string 'content', "
                f"but is {item!r:.80}."
            )
        if self.frame is None:
            raise ValueError(f"{self.name} has no chat template. Pass plain strings, without chat=True.")
        return item

    def ids(self, items: Sequence[Any]) -> list[list[int]]:
        strings = [item if isinstance(item, str) else self._render(item) for item in items]
        rows, bos = self._split(strings), first_token(self.tokenizer)
        for item, row in zip(items, rows, strict=True):
            while row[:2] == [bos, bos]:
                del row[0]
            if self.bos and row[:1] != [bos] and not self.is_chat(item):
                row.insert(0, bos)
        return rows

    def cut(self, item: Any, row: list[int], limit: int) -> list[int]:
        """Shorten to `limit` tokens. A chat loses content and keeps its template."""
        if isinstance(item, str):
            return self._cut_rendered(item, row, limit) if self.is_chat(item) else self._cut_text(row, limit)
        messages = [dict(message) for message in item]
        while len(row) > limit:
            contents = self._split([message["content"] for message in messages])
            size = _level([len(content) for content in contents], len(row) - limit)
            before = len(row)
            for message, content in zip(messages, contents, strict=True):
                if len(content) > size:
                    message["content"] = self.tokenizer.decode(content[:size]).rstrip("\ufffd")
            row = self.ids([messages])[0]
            if size == 0 or len(row) >= before:
                raise self._too_short(limit)
        return row

    def _cut_text(self, row: list[int], limit: int) -> list[int]:
        if limit <= self.bos:
            raise self._too_short(limit)
        return row[:limit]

    def _cut_rendered(self, text: str, row: list[int], limit: int) -> list[int]:
        """With the messages unknown, shorten the longest stretches between the template's special tokens."""
        ending = self._split([self.frame[1]])[0] if self.frame and text.endswith(self.frame[1]) else []
        special = set(self.tokenizer.added_tokens_decoder)
        runs = [
            (fixed, list(run))
            for fixed, run in itertools.groupby(row[: len(row) - len(ending)], special.__contains__)
        ]
        size = _level([0 if fixed else len(run) for fixed, run in runs], len(row) - limit)
        if size < _SHORTEST_TURN:  # Any shorter, and role names would be cut.
            raise self._too_short(limit)
        return [token for fixed, run in runs for token in (run if fixed else run[:size])] + ending

    def _too_short(self, limit: int) -> ValueError:
        return ValueError(
            f"max_length={limit} leaves no room for text beside BOS or the chat template. Raise it."
        )

    def is_chat(self, item: Any) -> bool:
        """Whether this is a conversation, or a string that is already in the template."""
        return not isinstance(item, str) or bool(
            self.frame and self.frame[0] and item.startswith(self.frame[0])
        )

    def _render(self, messages: Sequence[Any]) -> str:
        reply = messages[-1]["role"] != "assistant"
        return self.tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=reply)

    def _split(self, strings: list[str]) -> list[list[int]]:
        longest = max(map(len, strings), default=0)
        limits.check_limit(
            longest,
            limits.TEXT_CHARACTERS,
            "The length of one text, in characters,",
            "Split it into documents.",
        )
        try:
            "".join(strings).encode()
        except UnicodeEncodeError as error:
            near = error.object[max(0, error.start - 20) : error.end]
            raise ValueError(
                f"A text is not valid Unicode at {near!r}. Decode it with its own encoding."
            ) from error
        return self.tokenizer(strings, add_special_tokens=False, verbose=False)["input_ids"]


def _level(sizes: list[int], excess: int) -> int:
    """The largest size to which the longest messages can be cut so that `excess` tokens go."""
    fitting = (size for size in range(max(sizes), 0, -1) if sum(max(0, s - size) for s in sizes) >= excess)
    return next(fitting, 0)
