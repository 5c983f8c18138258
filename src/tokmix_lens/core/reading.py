"""How texts become rows of activations."""

from dataclasses import dataclass, field
from typing import Any

from tokmix_lens.core.checks import check_choice, check_count, check_flags
from tokmix_lens.core.messages import argument

POOLS = ("last", "mean", "tokens")
_PACKS = {"last": ("end", "cut"), "mean": ("split", "end", "cut"), "tokens": ("split", "join", "end", "cut")}
"""What each pooling can do with a long text. The first is its default."""
_SAVED = ("bos", "max_length", "pool", "pack", "chat")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Made from a public function's keywords, passed whole, and kept in `Origin`. See `capture` for each."""

    pool: str = "last"
    chat: bool = False
    bos: bool = True
    max_length: int | None = None
    pack: str | None = None
    include_first: bool = field(default=False, compare=False)
    max_tokens: int | None = field(default=None, compare=False)
    saved: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """What `from_json` was given. A recording or another library's SAE tells only some of the fields."""

    def __post_init__(self) -> None:
        check_choice("pool", self.pool, POOLS)
        if self.pack is None:
            object.__setattr__(self, "pack", _PACKS[self.pool][0])
        check_choice(f"With pool={self.pool!r}, pack", self.pack, _PACKS[self.pool])
        check_flags(chat=self.chat, bos=self.bos, include_first=self.include_first)
        vars(self).update(chat=bool(self.chat), bos=bool(self.bos))  # JSON can't hold numpy's.
        if self.max_tokens is not None:
            check_count("max_tokens", self.max_tokens)
            if self.pool != "tokens":
                wanted = argument("pool", "tokens")
                raise ValueError(f"{argument('max_tokens')} needs {wanted}, but pool is {self.pool!r}.")

    @property
    def truncates(self) -> bool:
        """Whether a long text loses tokens, and does not go on in further windows."""
        return self.pack in ("end", "cut")

    def to_json(self) -> dict[str, Any]:
        """The fields that are known, of those that an origin keeps."""
        return {name: getattr(self, name) for name in _SAVED} if self.saved is None else dict(self.saved)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Reading":
        """A field that `saved` lacks has its default."""
        known: dict[str, Any] = {name: saved[name] for name in _SAVED if name in saved}
        known |= {name: bool(known[name]) for name in ("bos", "chat") if name in known}  # A file may have 0.
        return cls(**known, saved=saved)


UNKNOWN = Reading.from_json({})
"""The reading of rows that came as a plain tensor."""
