"""Token ids as bytes and as labels that a person can tell apart."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

# Byte-level BPE spells a visible byte as itself, and the others as code points from 256 upwards.
_VISIBLE = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {
    chr(256 + i): b for i, b in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's pieces, without the tokenizer. The empty one labels tokens by id."""

    pieces: dict[int, str] = field(default_factory=dict, repr=False)
    added: frozenset[int] = frozenset()
    byte_level: bool = False

    @classmethod
    def of(cls, tokenizer: Any) -> "Vocabulary":
        if tokenizer is None:
            return cls()
        decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
        return cls(
            pieces={token_id: piece for piece, token_id in tokenizer.get_vocab().items()},
            added=frozenset(tokenizer.added_tokens_decoder),
            byte_level="ByteLevel" in repr(decoder) or hasattr(tokenizer, "byte_decoder"),
        )

    def bytes_of(self, token_id: int) -> bytes:
        """The bytes that a token adds to a text."""
        piece = self.pieces.get(token_id)
        if piece is None:
            return f"#{token_id}".encode()
        if token_id in self.added:
            return piece.encode()
        if self.byte_level and all(c in _BYTE_OF for c in piece):
            return bytes(_BYTE_OF[c] for c in piece)
        if match := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("\u2581", " ").encode()

    def table(self, token_ids: Iterable[int]) -> pd.DataFrame:
        """Columns `token_id`, `token` and `bytes`."""
        ids = [int(i) for i in token_ids]
        raw = [self.bytes_of(i) for i in ids]
        return pd.DataFrame({"token_id": ids, "token": [readable(b) for b in raw], "bytes": raw})


def readable(raw: bytes) -> str:
    r"""Text with nothing invisible: a stray byte is `\xe4`, a newline `\n`, a backslash `\\`."""
    return "".join(map(_visible, raw.decode(errors="surrogateescape")))


def _visible(char: str) -> str:
    code = ord(char)
    if 0xDC80 <= code <= 0xDCFF:
        return f"\\x{code - 0xDC00:02x}"
    if char.isprintable() and char != "\\":
        return char
    # Python would write these as \xNN, which here means a stray byte.
    return f"\\u{code:04x}" if 0x80 <= code <= 0xFF else char.encode("unicode_escape").decode()
