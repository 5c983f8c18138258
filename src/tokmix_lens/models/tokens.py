"""Show the token ids that a model is given."""

from typing import Any

from tokmix_lens.core.reading import Reading
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.batches import Tokens, pad
from tokmix_lens.models.tokenising import Texts, encode


def tokenize(
    model: Any,
    texts: Texts,
    *,
    chat: bool = False,
    bos: bool = True,
    max_length: int | None = None,
    continue_reply: bool = False,
) -> Tokens:
    """The `(ids, mask)` that `capture`, `logits` and `generate` use, padded on the left.

    A `positions=` mask for those functions has this layout. A long text keeps its end. A chat that
    ends with the assistant is closed, as `capture` reads it; `continue_reply=True` leaves that turn open, as
    `logits` and `generate` do. The other options are those of `capture`.
    """
    host = host_of(model)
    reading = Reading(chat=chat, bos=bos, max_length=max_length)
    rows = encode(host, texts, reading, continue_reply=continue_reply).rows
    return pad(rows, "left", host.pad_id or 0)
