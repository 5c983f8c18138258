"""A dictionary of codes at one site, and the hooks that it makes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from tokmix_lens.activations.live import Live
from tokmix_lens.activations.rows import Activations, RowsLike, read_rows
from tokmix_lens.activations.text_hashes import Hashes
from tokmix_lens.core import saving
from tokmix_lens.core.checks import check_choice, check_memory, is_integer
from tokmix_lens.core.messages import listing
from tokmix_lens.core.origin import Origin
from tokmix_lens.core.reading import UNKNOWN, Reading
from tokmix_lens.core.site import Site
from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.core.views import Summarised, View, fragment, place
from tokmix_lens.dictionaries.autoencoder import Autoencoder
from tokmix_lens.dictionaries.code_edits import CodeEdit, SetCodes, Splice, SteerCodes
from tokmix_lens.dictionaries.code_recording import CodeRecording, RecordCodes, recording_by
from tokmix_lens.dictionaries.reconstruction_error import row_errors
from tokmix_lens.dictionaries.top_contexts import top_contexts
from tokmix_lens.hooks.hook import BoundHook, Hook, placed
from tokmix_lens.hooks.positions import Positions, PositionsLike
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.hook_registry import bind
from tokmix_lens.steering.direction import Direction
from tokmix_lens.steering.patch_sources import Source

Codes = int | Sequence[int] | np.ndarray | Tensor
"""One code or several, by number."""
Target = str | float | Sequence[float] | Tensor


class Dictionary(Summarised, Autoencoder):
    """Encodes the stream at one site as codes, and decodes them linearly. It holds no model.

    `splice` puts the reconstruction in the activation's place. Every other verb keeps the reconstruction
    error, so an edit that changes no code changes no logit. Verbs take the keywords of `Direction`'s:
    `positions`, `include_first`, `site` and `transfer`.

    A subclass gives `decoder`, `encode_rows`, `decode_rows` and `level`, which is each code's value when it
    is `"on"` or `"off"`. The methods that end in `_rows` take two axes, on the dictionary's device, and check
    nothing.

    Attributes:
        vectors: A row for each code: how the stream moves with one unit of it. The verbs write along these.
            An SAE's are its decoder's rows. A dense dictionary's are measured, by regressing rows on a code.
        history: For a dictionary that was trained here, the held-out metrics along the way.
        finished: False if its training was stopped.
    """

    trained_on: Hashes | None = None
    """A hash of each text that it was trained on, where that is known."""

    def __init__(self, origin: Origin | None, site: Site | None = None) -> None:
        super().__init__(origin, site)
        self.history, self.finished = of_kind("training", pd.DataFrame()), True

    @property
    def reading(self) -> Reading:
        return self.origin.reading if self.origin else UNKNOWN

    @property
    def tokenisation(self) -> dict[str, Any]:
        """How the texts that it was made on were read."""
        return self.reading.to_json()

    def encode(self, x: RowsLike, codes: Codes | None = None) -> Float[Tensor, "*batch n_codes"]:
        """The codes of raw activations: all of them, or only those listed."""
        chosen = None if codes is None else list(self.check_codes(codes))
        rows = self.read(x)
        n = rows[..., 0].numel()
        if rows.is_cpu:
            remedy = "Choose some with codes=, or encode a slice at a time."
            check_memory(8 * n * len(chosen or self.decoder), f"Encoding {n:,} rows", remedy)
        z = self.on_rows(lambda flat: self.encode_rows(flat, chosen), rows)
        if self.normalises_rows or self.conversion_for(x):
            z.encoded_from = x  # type: ignore[attr-defined]  # On the codes, so no other call can mix it up.
        return z

    def decode(
        self, z: Float[Tensor, "*batch n_codes"], rows: RowsLike | None = None
    ) -> Float[Tensor, "*batch d_model"]:
        """The activations that codes stand for.

        `rows` are those that were encoded, which `z` remembers if it comes straight from `encode`. They
        matter for an SAE that normalises each row, and at `"final"` for `Activations` from other weight
        processing, whose coordinates the result then has.
        """
        rows = getattr(z, "encoded_from", None) if rows is None else rows
        codes = read_rows(z, None, self.n_codes, "The codes")
        if self.normalises_rows:
            if rows is None or tuple(rows.shape[:-1]) != codes.shape[:-1]:
                raise ValueError(
                    "This SAE normalises each row, so decoding needs their scales. Use decode(z, rows=x), "
                    "with a row for each of z's."
                )
            self.on_rows(lambda flat: self.encode_rows(flat, [0]), self.read(rows))  # It keeps their scales.
        return self._converted_back(self.on_rows(self.decode_rows, codes), rows)

    def forward(self, x: RowsLike) -> Float[Tensor, "*batch d_model"]:
        """Reconstruct activations: `decode(encode(x))`, by a faster way where there is one."""
        self.refresh()
        return self._converted_back(self.on_rows(self.reconstruct_rows, self.read(x)), x)

    def evaluate(self, x: RowsLike, *, batch_size: int = 4096) -> dict[str, float]:
        """How well rows are reconstructed.

        Returns `mse`, the squared error of a row in raw units, summed over dimensions, and `fvu`, that
        error as a share of the rows' variance about their mean. Rows that are over four times as long as the
        median are left out of both. If there are any, `outsized_rows` is their share.
        """
        errors, outsized = row_errors(self, x, batch_size)
        error, variance = errors.mean(dim=1)
        found = {"mse": float(error), "fvu": float(error / variance)}
        return found | {"outsized_rows": float(outsized.double().mean())} if outsized.any() else found

    def direction(self, codes: Codes) -> Direction:
        """A code's row of `vectors`. For several codes, the sum of theirs at length 1 each."""
        return self._direction(self.check_codes(codes), site=None)

    def splice(
        self,
        *,
        positions: PositionsLike = "all",
        include_first: bool = False,
        site: Site | None = None,
        transfer: bool = False,
    ) -> Hook:
        """A hook that replaces the stream by its reconstruction."""
        return self._hook(Splice(self, "splice", (), Positions(positions, include_first)), site, transfer)

    def steer(
        self,
        codes: Codes,
        alpha: float | Float[Tensor, ""] = 4.0,
        *,
        units: str = "norm",
        positions: PositionsLike = "all",
        include_first: bool = True,
        site: Site | None = None,
        transfer: bool = False,
    ) -> Hook:
        """A hook that adds `direction(codes)`. `alpha` and the keywords are those of `Direction.steer`."""
        chosen = self.check_codes(codes)
        hook = self._direction(chosen, site).steer(
            alpha, units=units, positions=positions, include_first=include_first, site=site, transfer=transfer
        )
        return replace(hook, edit=SteerCodes(self, chosen, hook.edit))  # type: ignore[arg-type]

    def ablate(
        self,
        codes: Codes,
        to: Target = "off",
        *,
        positions: PositionsLike = "all",
        include_first: bool = False,
        site: Site | None = None,
        transfer: bool = False,
    ) -> Hook:
        """A hook that turns codes off: a clamp to their `level("off")`, or to `to`."""
        edit = self._setting("ablate", codes, to, Positions(positions, include_first))
        return self._hook(edit, site, transfer)

    def clamp(
        self,
        codes: Codes,
        to: Target = "on",
        *,
        positions: PositionsLike = "all",
        include_first: bool = False,
        site: Site | None = None,
        transfer: bool = False,
    ) -> Hook:
        """A hook that sets codes to `to`: `"on"`, `"off"`, a number, or a number for each code.

        For an SAE it adds `(to - code)` times the decoder's row, as editing the codes between `encode` and
        `decode` does. For a dense dictionary it moves the stream along the codes' `vectors` until, encoded
        again, they equal `to`. A tensor as `to` takes gradients.
        """
        edit = self._setting("clamp", codes, to, Positions(positions, include_first))
        return self._hook(edit, site, transfer)

    def patch(
        self,
        codes: Codes | None,
        source: Activations | Float[Tensor, "*batch d_model"],
        *,
        positions: PositionsLike | None = None,
        include_first: bool = False,
        site: Site | None = None,
        transfer: bool = False,
    ) -> Hook:
        """A hook that clamps codes to their values in another run. `source` is as in `Direction.patch`.

        With `codes=None`, or a list of them all, the whole reconstruction is swapped for the source's.
        """
        whole = codes is None or len(self.check_codes(codes)) == self.n_codes
        chosen = () if codes is None or whole else self._check_settable(codes)
        if isinstance(source, Activations) and not transfer:
            self.read(source[:1])
        rows = Source(source, None if transfer else self.origin, self.d_model, positions, include_first)
        return self._hook(SetCodes(self, "patch", chosen, rows.positions, rows), site, transfer)

    def record(
        self,
        model: Any,
        codes: Codes | None = None,
        *,
        grad: bool = False,
        include_first: bool = False,
        site: Site | None = None,
        transfer: bool = False,
    ) -> AbstractContextManager[CodeRecording]:
        """Record the codes of every pass made inside a `with` block, and change no logit.

        With `grad=True` they stay in the autograd graph, and after a backward pass the recording's `.grad`
        holds their gradients.
        """
        chosen = () if codes is None else self.check_codes(codes)
        edit = RecordCodes(self, chosen, Positions("all", include_first), grad)
        return recording_by(self._hook(edit, site, transfer), model, edit.recording)

    def top_contexts(
        self,
        acts: Activations | Live,
        model: Any,
        codes: Codes | None = None,
        *,
        k: int = 10,
        window: int = 8,
        progress: bool = True,
    ) -> pd.DataFrame:
        """Each code's `k` highest tokens in their texts, from one pass in bounded memory.

        Args:
            acts: Activations of every token: in memory, on disk or a stream.
            model: The model, for its tokenizer.
            codes: By default all.
            k: Contexts for each code.
            window: Tokens to show on each side.
            progress: Show a bar when the job takes more than a second.

        Returns:
            A row for each context: `code`, `rank`, `value`, `text`, `position`, `before`, `token`, `after`.
        """
        self.check(model)
        chosen = None if codes is None else list(self.check_codes(codes))
        vocabulary = host_of(model).vocabulary
        return top_contexts(self, acts, vocabulary, chosen, k=k, window=window, progress=progress)

    def check(self, model: Any) -> BoundHook:
        """Attach `model`, and refuse it if this dictionary does not belong to it."""
        return bind(host_of(model), self.splice(site=0 if self.site is None else None))

    def check_codes(self, codes: Codes) -> tuple[int, ...]:
        # One code or several, as distinct numbers.
        given = codes.tolist() if hasattr(codes, "tolist") else codes
        chosen: Any = tuple(given) if isinstance(given, list | tuple | range | set) else (given,)
        chosen = [code.tolist() if isinstance(code, Tensor) else code for code in chosen]
        valid = all(is_integer(code) and 0 <= code < self.n_codes for code in chosen)
        if not chosen or not valid or len(set(chosen)) < len(chosen):
            raise ValueError(
                f"codes must be one or more distinct numbers from 0 to {self.n_codes - 1}, but are "
                f"{codes!r:.80}."
            )
        return tuple(map(int, chosen))

    def summary(self) -> View:
        kind = "sparse" if self.sparse else "dense"
        facts = {"Codes": f"{self.n_codes:,}, {kind}, in a stream of width {self.d_model:,}"}
        if (config := getattr(self, "config", None)) is not None:
            facts["Variant"] = config.describe()
        if len(self.history):
            last, unfinished = self.history.iloc[-1], "" if self.finished else ", not finished"
            codes_on = f", {last['l0']:.1f} codes on" if "l0" in last else ""
            facts["Training"] = f"{int(last['step']):,} steps, {int(last['rows']):,} rows{unfinished}"
            facts["Held out"] = f"{last['fvu']:.3%} of the variance unexplained{codes_on}"
        note = "Reconstruction does not show that codes are concepts. See compare, and show_concept."
        return View(fragment("facts", f"{type(self).__name__}: {place(self.origin, self.site)}", facts, note))

    def extra_repr(self) -> str:
        model = f"{self.origin.model}, " if self.origin else ""
        return f"{model}site={self.site!r}, n_codes={self.n_codes}, d_model={self.d_model}"

    def _to_saved(self, kind: str, **fields: Any) -> saving.Saved:
        """A subclass's own `fields`, with the weights and what every dictionary saves."""
        fields |= {"origin": self.origin and self.origin.to_json(), "history": self.history.to_dict("list")}
        texts = {} if self.trained_on is None else {"trained_on": torch.from_numpy(self.trained_on)}
        return saving.Saved(kind, fields, self.state_dict() | texts)

    def _restore(self, saved: saving.Saved) -> Self:
        """Take back the origin, the history and the hashes of the training texts."""
        self.origin = saved.fields["origin"] and Origin.from_json(saved.fields["origin"])
        self.history = of_kind("training", pd.DataFrame(saved.fields["history"]))
        self.trained_on = saved.tensors["trained_on"].numpy() if "trained_on" in saved.tensors else None
        return self

    def _converted_back(self, result: Tensor, x: RowsLike | None) -> Tensor:
        conversion = self.conversion_for(x)
        return conversion.rows_back(result) if conversion else result

    def _direction(self, codes: tuple[int, ...], site: Site | None) -> Direction:
        vectors = self.vectors.detach()[list(codes)]
        vector = vectors[0] if len(codes) == 1 else nn.functional.normalize(vectors, dim=1).sum(dim=0)
        return Direction(vector, self._site(site), origin=self.origin, name=f"code {listing(codes)}")

    def _check_settable(self, codes: Codes) -> tuple[int, ...]:
        """Codes that an edit can set."""
        return self.check_codes(codes)

    def _setting(self, verb: str, codes: Codes, to: Any, positions: Positions) -> SetCodes:
        chosen = self._check_settable(codes)
        if isinstance(to, str):
            check_choice("to", to, ("on", "off"))
            to = self.level(to)[list(chosen)]
            if to.isnan().any():
                raise ValueError(
                    f"One of codes {listing(chosen)} has never been seen on. Give a number as to=."
                )
        target = to if isinstance(to, Tensor) else torch.tensor(np.asarray(to, dtype=float))
        if target.shape not in ((), (1,), (len(chosen),)) or not target.isfinite().all():
            raise ValueError(
                f"to must be 'on', 'off', one finite number or {len(chosen)} of them, but is {to!r:.80}."
            )
        return SetCodes(self, verb, chosen, positions, target)

    def _hook(self, edit: CodeEdit, site: Site | None, transfer: bool) -> Hook:
        self.refresh()
        return placed(edit, edit.positions, self._site(site), self.origin, site=site, transfer=transfer)

    def _site(self, given: Site | None) -> Site:
        site = given if self.site is None else self.site
        if site is None:
            raise ValueError(
                "This dictionary was made from a plain tensor, so it knows no site. Pass site= to the verb, "
                "or set its .site."
            )
        return site
