"""What each kind of dictionary provides. The edits, recording, contexts and errors need nothing else."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from tokmix_lens.activations.rows import Activations, RowsLike, StreamRows, read_rows
from tokmix_lens.core.origin import Conversion, Origin
from tokmix_lens.core.site import Site, parse_site

CodeValues = Float[Tensor, "n k"]
"""For each row, the values of all codes or of `k` chosen ones."""


class Autoencoder(nn.Module):
    """The base of `Dictionary`, whose subclasses give `decoder`, `encode_rows`, `decode_rows` and `level`."""

    decoder: Float[Tensor, "n_codes d_model"]
    """A row for each code: what one unit of it adds to the reconstruction."""
    sparse = False
    """Whether a code of zero means "off", so that counting the others has a meaning."""
    normalises_rows = False
    """Whether `decode_rows` undoes a scaling of each row that the last `encode_rows` made."""
    n_groups = 1
    """How many runs of codes are normalised apart."""

    def __init__(self, origin: Origin | None, site: Site | None = None) -> None:
        super().__init__()
        self.origin, self.site = origin, origin.site if origin else site

    @property
    def n_codes(self) -> int:
        return self.decoder.shape[0]

    @property
    def d_model(self) -> int:
        return self.decoder.shape[1]

    @property
    def vectors(self) -> Float[Tensor, "n_codes d_model"]:
        return self.decoder

    def level(self, name: str) -> Float[Tensor, "n_codes"]:
        raise NotImplementedError

    def encode_rows(self, rows: StreamRows, codes: list[int] | None = None) -> CodeValues:
        raise NotImplementedError

    def decode_rows(self, z: CodeValues) -> StreamRows:
        raise NotImplementedError

    def reconstruct_rows(self, rows: StreamRows) -> StreamRows:
        return self.decode_rows(self.encode_rows(rows))

    def row_scales(self, rows: StreamRows) -> Float[Tensor, "n 1"] | float:
        """What the decoder's output is multiplied by, in a dictionary that normalises each row."""
        return 1.0

    def move_rows(
        self, rows: StreamRows, codes: list[int] | None, now: CodeValues, wanted: CodeValues
    ) -> StreamRows:
        """What to add to rows to take these codes, or all, from `now` to `wanted`."""
        decoder = self.decoder if codes is None else self.decoder[codes]
        return (wanted - now) @ decoder * self.row_scales(rows)

    def refresh(self) -> None:
        """Drop whatever was derived from weights that have since changed."""

    def check_origin(self, found: Origin) -> None:
        """Refuse a model for a reason that comparing origins does not show."""

    def read(self, x: RowsLike) -> Float[Tensor, "*batch d_model"]:
        """`x` as a tensor in this dictionary's coordinates. Activations from elsewhere are refused."""
        if isinstance(x, Activations):
            only_site = self.origin is None and self.site is not None
            if only_site and x.site != parse_site(self.site, x.origin.n_layers):
                raise ValueError(f"{x!r} is not from this dictionary's site, {self.site!r}. Capture there.")
            self.check_origin(x.origin)
        return read_rows(x, self.origin, self.d_model, "The activations")

    def conversion_for(self, x: RowsLike | None) -> Conversion | None:
        """What `read` does to `x`, if it comes from weights that are processed differently."""
        return self.origin.conversion_from(x.origin) if self.origin and isinstance(x, Activations) else None

    def on_rows(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Call one of the `_rows` methods on a tensor with any leading axes, from any device."""
        with torch.autocast(self.decoder.device.type, enabled=False):
            result = function(x.reshape(-1, x.shape[-1]).to(self.decoder))
        return result.reshape(*x.shape[:-1], result.shape[-1]).to(x.device)
