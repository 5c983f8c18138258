"""Record a dictionary's codes, and their gradients, while users run the model by their own means."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from tokmix_lens.activations.rows import StreamRows
from tokmix_lens.capturing.record import Places
from tokmix_lens.core.origin import Origin
from tokmix_lens.dictionaries.autoencoder import Autoencoder, CodeValues
from tokmix_lens.dictionaries.code_edits import CodeEdit, TokenMask
from tokmix_lens.hooks.hook import Hook
from tokmix_lens.hooks.positions import Positions
from tokmix_lens.hooks.token_grid import Grid
from tokmix_lens.models import hook_registry
from tokmix_lens.models.attach import host_of


class CodeRecording:
    """What `Dictionary.record` has seen so far: a row for each token, ordered by text and position."""

    def __init__(self) -> None:
        self._places = Places()
        self._passes: list[tuple[Tensor, Tensor]] = []

    def add(self, codes: CodeValues, chosen: TokenMask, grid: Grid) -> None:
        """Keep one pass's codes, which are those of its `chosen` entries."""
        self._passes.append((codes, self._places.add(grid, chosen)[chosen].to(codes.device)))

    @property
    def rows(self) -> pd.DataFrame:
        """What each row is: `text`, `position` and `generated`."""
        return self._table().reset_index(drop=True)

    @property
    def codes(self) -> CodeValues:
        return self._gathered([codes for codes, _ in self._passes])

    @property
    def grad(self) -> CodeValues:
        """The gradient of whatever `backward` was called on, with the reconstruction error held fixed."""
        gradients = [codes.grad if codes.requires_grad else None for codes, _ in self._passes]
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                "The codes have no gradient. Record with grad=True, run the model with gradients on, as "
                "logits(..., grad=True) does, and call backward first."
            )
        pairs = zip(gradients, self._passes, strict=True)
        return self._gathered([torch.zeros_like(codes) if g is None else g for g, (codes, _) in pairs])

    def _table(self) -> pd.DataFrame:
        if not self._passes:
            raise ValueError(
                "No token has reached the dictionary's site. Run the model inside the with block."
            )
        return self._places.table()

    def _gathered(self, values: list[Tensor]) -> CodeValues:
        order = self._table().index.to_list()
        kept = [value[fresh] for value, (_, fresh) in zip(values, self._passes, strict=True)]
        return torch.cat(kept)[order]


class RecordCodes(CodeEdit):
    """An edit that changes nothing, and adds each pass's codes to its `recording`."""

    def __init__(self, source: Autoencoder, codes: tuple[int, ...], positions: Positions, grad: bool) -> None:
        super().__init__(source, "record", codes, positions)
        self.recording, self.grad = CodeRecording(), grad

    def check_convertible(self, origin: Origin) -> None:
        """Reading converts exactly."""

    def change_rows(self, rows: StreamRows, chosen: TokenMask, grid: Grid | None) -> StreamRows:
        assert grid is not None
        codes = list(self.codes) or None
        if not (self.grad and torch.is_grad_enabled()):
            with torch.no_grad():
                self.recording.add(self.source.encode_rows(rows, codes).cpu(), chosen, grid)
            return torch.zeros_like(rows)
        # Adding `z - encoded` changes no value. It sends the later layers' gradient to `z`, and cancels on
        # the way further back, so that earlier layers get what they would have got.
        encoded = self.source.encode_rows(rows, codes)
        z = encoded.clone().requires_grad_()
        z.retain_grad()
        self.recording.add(z, chosen, grid)
        vectors = self.source.vectors if codes is None else self.source.vectors[codes]
        return (z - encoded) @ vectors * self.source.row_scales(rows.detach())


@contextmanager
def recording_by(hook: Hook, model: Any, recording: CodeRecording) -> Iterator[CodeRecording]:
    """Run the hook of a `RecordCodes` after the user's own hooks, for the length of a `with` block."""
    host = host_of(model)
    bound = hook_registry.bind(host, hook)
    with hook_registry.recording_tap(host, bound.hook.site, bound):
        yield recording
