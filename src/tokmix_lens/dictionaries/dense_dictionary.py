"""A dictionary whose codes are all on at once. It writes along other vectors than it decodes with.

Many decoders fit dense codes, and the shortest points where rows hardly vary, so it barely affects the model.
The verbs use the direction in which rows move with a code: their regression on it. Setting codes along those
directions is the smallest change, measured against the rows' covariance.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tokmix_lens.activations.outsized_rows import without_outsized
from tokmix_lens.activations.rows import RowsLike, StreamRows
from tokmix_lens.core.checks import check_choice
from tokmix_lens.core.kernels import product, sorted_rows
from tokmix_lens.core.messages import listing
from tokmix_lens.core.origin import Origin
from tokmix_lens.core.site import Site
from tokmix_lens.dictionaries.autoencoder import CodeValues
from tokmix_lens.dictionaries.clamping import Readout
from tokmix_lens.dictionaries.dictionary import Codes, Dictionary
from tokmix_lens.dictionaries.reconstruction_error import sample_for

QUANTILES = (0.0, 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99, 1.0)
LEVELS = {"off": 0.5, "on": 0.99}
CODES_AT_ONCE = 1024


class DenseDictionary(Dictionary):
    """Its levels and `vectors` are measured on rows. A subclass also gives `readout`."""

    code_quantiles: Float[Tensor, "n_codes levels"]
    code_vectors: Float[Tensor, "n_codes d_model"] | None

    def __init__(self, origin: Origin | None, site: Site | None = None) -> None:
        super().__init__(origin, site)
        self.register_buffer("code_quantiles", None)
        self.register_buffer("code_vectors", None)

    @property
    def vectors(self) -> Float[Tensor, "n_codes d_model"]:
        if self.code_vectors is None:
            raise ValueError(
                "This dictionary was saved without the directions in which rows move with its codes, which "
                "steering, editing and describing a code need. Call its measure_levels(acts) once, with "
                "activations like those that it was trained on, and save it again."
            )
        return self.code_vectors

    @property
    def quantiles(self) -> pd.DataFrame:
        """A row for each code: its quantiles over a sample of the training rows."""
        return pd.DataFrame(self.code_quantiles.float().cpu().numpy(), columns=QUANTILES).rename_axis("code")

    def level(self, name: str) -> Float[Tensor, "n_codes"]:
        """`"off"` is a code's median, as most tokens lack any one concept; `"on"`, its 99th percentile."""
        check_choice("name", name, tuple(LEVELS))
        return self.code_quantiles[:, QUANTILES.index(LEVELS[name])].clone()

    def measure_levels(self, x: RowsLike) -> None:
        """Take each code's levels and its row of `vectors` from up to 16,384 rows, less the outsized ones."""
        place = self.decoder.device.type
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(place, enabled=False):
            self.refresh()
            self._measure(without_outsized(sample_for(self, x), self.origin))

    def readout(self, codes: list[int]) -> Readout:
        """How these codes depend on a row."""
        raise NotImplementedError

    def move_rows(
        self, rows: StreamRows, codes: list[int] | None, now: CodeValues, wanted: CodeValues
    ) -> StreamRows:
        if codes is None:  # Codes that all come from one row are reached by swapping the reconstruction.
            return super().move_rows(rows, codes, now, wanted)
        readout = self.readout(codes)
        change, reached = readout.move_by(rows, self.vectors[codes], self.decoder[codes], wanted - now)
        if not reached.all():
            shown = [round(value, 3) for value in wanted[~reached][0].tolist()]
            raise ValueError(
                f"No move takes codes {listing(codes)} to {listing(shown)}: a norm "
                "bounds codes, and similar codes can't be set apart. Choose fewer codes or a value nearer "
                "level('on'), or use steer."
            )
        return change

    def _check_settable(self, codes: Codes) -> tuple[int, ...]:
        chosen = self.check_codes(codes)
        if len(chosen) >= self.vectors.shape[1]:
            raise ValueError(
                f"A row of width {self.d_model} can't set {len(chosen)} dense codes apart. Choose fewer; to "
                "patch them all, pass codes=None."
            )
        return chosen

    def _measure(self, rows: StreamRows) -> None:
        centred = rows - rows.mean(dim=0)
        if not centred.any():
            raise ValueError(
                f"Measuring needs rows that differ, but got {len(rows)} equal ones. Capture more."
            )
        if self.origin is not None and (flat := self.origin.flat_direction()) is not None:
            centred.addr_(centred @ flat.to(rows), flat.to(rows), alpha=-1)
        places = np.round(np.array(QUANTILES) * (len(rows) - 1)).astype(int)
        quantiles, vectors = [], []
        for z in self._tiles_of_codes(rows):
            quantiles.append(sorted_rows(z)[:, places])
            z = z - z.mean(dim=1, keepdim=True)
            vectors.append((product(z, centred) / z.square().sum(dim=1, keepdim=True)).nan_to_num(0, 0, 0))
        self.code_quantiles, self.code_vectors = torch.cat(quantiles), torch.cat(vectors)

    def _tiles_of_codes(self, rows: StreamRows) -> Iterator[Float[Tensor, "tile n"]]:
        """Every code of these rows, a few codes at a time."""
        for tile in torch.arange(self.n_codes).split(CODES_AT_ONCE):
            yield self.readout(tile.tolist()).read(rows).T
