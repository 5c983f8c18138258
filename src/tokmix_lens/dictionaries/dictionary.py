"""A dictionary of codes at one site, and the hooks that it makes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from tokmix_lens.activations.rows import Activations, read_rows
from tokmix_lens.activations.text_hashes import Hashes
from tokmix_lens.core.checks import check_choice, check_memory, is_integer
from tokmix_lens.core.messages import listing
from tokmix_lens.core.origin import Conversion, Origin
from tokmix_lens.core.reading import UNKNOWN, Reading
from tokmix_lens.core.site import Site, parse_site
from tokmix_lens.core.views import Summarised, View, fragment, place
from tokmix_lens.dictionaries.code_edits import SetCodes, Splice, SteerCodes
from tokmix_lens.dictionaries.code_recording import CodeRecording, record_codes
from tokmix_lens.dictionaries.row_errors import row_errors
from tokmix_lens.dictionaries.top_contexts import top_contexts
from tokmix_lens.hooks.hook import BoundHook, Hook, placed
from tokmix_lens.hooks.positions import Positions, PositionsLike
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.hook_registry import bind
from tokmix_lens.steering.direction import Direction
from tokmix_lens.steering.patch_sources import Source

Codes = int | Sequence[int] | np.ndarray | Tensor
Inputs = Activations | Float[Tensor, "*batch d_model"] | np.ndarray
Rows = Float[Tensor, "n d_model"]
Target = str | float | Sequence[float] | Tensor


class Dictionary(Summarised, nn.Module):
    """Encodes the stream at one site as codes, and decodes them linearly. It holds no model.

    `splice` puts the reconstruction in the activation's place. Every other verb keeps the reconstruction
    error, so an edit that changes no code changes no logit. Verbs take the options of `Direction`'s:
    `positions`, `include_first`, `site` and `transfer`.

    A subclass gives `decoder`, `encode_rows`, `decode_rows` and `level`. The methods that end in `_rows` take
    two axes, on the dictionary's device, and check nothing.
    """

    decoder: Float[Tensor, "n_codes d_model"]
    """A row for each code: what one unit of it adds to the reconstruction."""
    sparse = False
    """Whether a code of zero means "off", so that counting the others has a meaning."""
    normalises_rows = False
    """Whether `decode_rows` undoes a scaling of each row that the last `encode_rows` made."""
    trained_on: Hashes | None = None
    """A hash of each text that it was trained on, where that is known."""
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
        """A row for each code: how the stream moves with one unit of it. The verbs write along these.

        An SAE's are its decoder's rows. A dense dictionary's are measured, by regressing rows on each code.
        """
        return self.decoder

    @property
    def reading(self) -> Reading:
        return self.origin.reading if self.origin else UNKNOWN

    @property
    def tokenisation(self) -> dict[str, Any]:
        """How the texts that it was made on were read."""
        return self.reading.to_json()

    def encode(self, x: Inputs, codes: Codes | None = None) -> Float[Tensor, "*batch n_codes"]:
        """The codes of raw activations: all of them, or only those listed."""
        chosen = None if codes is None else list(self.check_codes(codes))
        rows = self.read(x)
        n = rows[..., 0].numel()
        if rows.is_cpu:
            remedy = "Choose some with codes=, or encode a slice at a time."
            check_memory(8 * n * len(chosen or self.decoder), f"Encoding {n:,} rows", remedy)
        z = self.on_rows(lambda flat: self.encode_rows(flat, chosen), rows)
        if self.normalises_rows or self._conversion(
            x
        ):  # Kept with the codes, so no other call can mix it up.
            z.encoded_from = x  # type: ignore[attr-defined]
        return z

    def decode(
        self, z: Float[Tensor, "*batch n_codes"], rows: Inputs | None = None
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

    def forward(self, x: Inputs) -> Float[Tensor, "*batch d_model"]:
        """Reconstruct activations: `decode(encode(x))`, by a faster way where there is one."""
        self.refresh()
        return self._converted_back(self.on_rows(self.reconstruct_rows, self.read(x)), x)

    def evaluate(self, x: Inputs, *, batch_size: int = 4096) -> dict[str, float]:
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
        return self._direction(self.check_codes(codes), None)

    def splice(
        self,
        *,
        positions: PositionsLike = "all",
        include_first: bool = False,
        site: Site | None = None,
        transfer: bool = False,
    ) -> Hook:
        """A hook that replaces the stream by its reconstruction."""
        where = Positions(positions, include_first)
        return self.hook(Splice(self, "splice", (), where), where, site, transfer)

    def steer(self, codes: Codes, alpha: float | Float[Tensor, ""] = 4.0, **options: Any) -> Hook:
        """A hook that adds `direction(codes)`. `alpha` and the options are those of `Direction.steer`."""
        chosen = self.check_codes(codes)
        hook = self._direction(chosen, options.get("site")).steer(alpha, **options)
        return replace(hook, edit=SteerCodes(self, chosen, hook.edit))  # type: ignore[arg-type]

    def ablate(self, codes: Codes, to: Target = "off", **options: Any) -> Hook:
        """A hook that turns codes off: a clamp to their `level("off")`, or to `to`."""
        return self._set("ablate", codes, to, **options)

    def clamp(self, codes: Codes, to: Target = "on", **options: Any) -> Hook:
        """A hook that sets codes to `to`: `"on"`, `"off"`, a number, or a number for each code.

        For an SAE it adds `(to - code)` times the decoder's row, as editing the codes between `encode` and
        `decode` does. For a dense dictionary it moves the stream along the codes' `vectors` until, encoded
        again, they equal `to`. A tensor as `to` takes gradients.
        """
        return self._set("clamp", codes, to, **options)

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
        chosen = () if codes is None or whole else self.check_settable(codes)
        if isinstance(source, Activations) and not transfer:
            self.read(source[:1])
        rows = Source(source, None if transfer else self.origin, self.d_model, positions, include_first)
        edit = SetCodes(self, "patch", chosen, rows.positions, rows)
        return self.hook(edit, rows.positions, site, transfer)

    def record(
        self, model: Any, codes: Codes | None = None, *, grad: bool = False, **options: Any
    ) -> AbstractContextManager[CodeRecording]:
        """Record the codes of every pass made inside a `with` block, and change no logit.

        With `grad=True` they stay in the autograd graph, and after a backward pass the recording's `.grad`
        holds their gradients. The options are `include_first`, `site` and `transfer`.
        """
        return record_codes(self, model, () if codes is None else self.check_codes(codes), grad, **options)

    def top_contexts(
        self,
        acts: Any,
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
        return top_contexts(self, acts, host_of(model).vocabulary, chosen, k, window, progress)

    def check(self, model: Any) -> BoundHook:
        """Attach `model`, and refuse it if this dictionary does not belong to it."""
        return bind(host_of(model), self.splice(site=0 if self.site is None else None))

    def check_origin(self, found: Origin) -> None:
        """Refuse a model for a reason that comparing origins does not show."""

    def row_scales(self, rows: Rows) -> Float[Tensor, "n 1"] | float:
        """What the decoder's output is multiplied by, in a dictionary that normalises each row."""
        return 1.0

    def level(self, name: str) -> Float[Tensor, "n_codes"]:
        """Each code's value when it is `"on"`, or when it is `"off"`."""
        raise NotImplementedError

    def encode_rows(self, rows: Rows, codes: list[int] | None = None) -> Float[Tensor, "n k"]:
        raise NotImplementedError

    def decode_rows(self, z: Float[Tensor, "n n_codes"]) -> Rows:
        raise NotImplementedError

    def reconstruct_rows(self, rows: Rows) -> Rows:
        return self.decode_rows(self.encode_rows(rows))

    def refresh(self) -> None:
        """Drop whatever was derived from weights that have since changed."""

    def move_rows(
        self, rows: Rows, codes: list[int] | None, now: Float[Tensor, "n k"], wanted: Float[Tensor, "n k"]
    ) -> Rows:
        """What to add to rows to take these codes, or all, from `now` to `wanted`."""
        return (
            (wanted - now) @ (self.decoder if codes is None else self.decoder[codes]) * self.row_scales(rows)
        )

    def read(self, x: Inputs) -> Float[Tensor, "*batch d_model"]:
        """`x` as a tensor in this dictionary's coordinates. Activations from elsewhere are refused."""
        only_site = isinstance(x, Activations) and self.origin is None and self.site is not None
        if only_site and x.site != parse_site(self.site, x.origin.n_layers):  # type: ignore[union-attr]
            raise ValueError(f"{x!r} is not from this dictionary's site, {self.site!r}. Capture there.")
        if isinstance(x, Activations):
            self.check_origin(x.origin)
        return read_rows(x, self.origin, self.d_model, "The activations")

    def on_rows(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Call one of the `_rows` methods on a tensor with any leading axes, from any device."""
        with torch.autocast(self.decoder.device.type, enabled=False):
            result = function(x.reshape(-1, x.shape[-1]).to(self.decoder))
        return result.reshape(*x.shape[:-1], result.shape[-1]).to(x.device)

    def check_codes(self, codes: Codes) -> tuple[int, ...]:
        """One code or several, as distinct numbers."""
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

    def check_settable(self, codes: Codes) -> tuple[int, ...]:
        """Codes that an edit can set."""
        return self.check_codes(codes)

    def hook(self, edit: Any, positions: Positions, site: Site | None, transfer: bool) -> Hook:
        """The hook that makes an edit of this dictionary."""
        self.refresh()
        return placed(edit, positions, self._site(site), self.origin, site, transfer, "dictionary")

    def tensors_to_save(self) -> dict[str, Tensor]:
        """The weights, and the record of the training texts."""
        record = {} if self.trained_on is None else {"trained_on": torch.from_numpy(self.trained_on)}
        return self.state_dict() | record

    def summary(self) -> View:
        kind = "sparse" if self.sparse else "dense"
        facts = {"Codes": f"{self.n_codes:,}, {kind}, in a stream of width {self.d_model:,}"}
        if (config := getattr(self, "config", None)) is not None:
            facts["Variant"] = config.describe()
        history = getattr(self, "history", None)
        if history is not None and len(history):
            last, unfinished = history.iloc[-1], "" if getattr(self, "finished", True) else ", not finished"
            codes_on = f", {last['l0']:.1f} codes on" if "l0" in last else ""
            facts["Training"] = f"{int(last['step']):,} steps, {int(last['rows']):,} rows{unfinished}"
            facts["Held out"] = f"{last['fvu']:.3%} of the variance unexplained{codes_on}"
        note = "Reconstruction does not show that codes are concepts. See compare, and show_concept."
        return View(fragment("facts", f"{type(self).__name__}: {place(self.origin, self.site)}", facts, note))

    def extra_repr(self) -> str:
        model = f"{self.origin.model}, " if self.origin else ""
        return f"{model}site={self.site!r}, n_codes={self.n_codes}, d_model={self.d_model}"

    def _conversion(self, x: Inputs | None) -> Conversion | None:
        return self.origin.conversion_from(x.origin) if self.origin and isinstance(x, Activations) else None

    def _converted_back(self, result: Tensor, x: Inputs | None) -> Tensor:
        conversion = self._conversion(x)
        return conversion.rows_back(result) if conversion else result

    def _direction(self, codes: tuple[int, ...], site: Site | None) -> Direction:
        vectors = self.vectors.detach()[list(codes)]
        vector = vectors[0] if len(codes) == 1 else nn.functional.normalize(vectors, dim=1).sum(dim=0)
        return Direction(vector, self._site(site), origin=self.origin, name=f"code {listing(codes)}")

    def _set(
        self,
        verb: str,
        codes: Codes,
        to: Any,
        *,
        positions: PositionsLike = "all",
        include_first: bool = False,
        site: Site | None = None,
        transfer: bool = False,
    ) -> Hook:
        chosen = self.check_settable(codes)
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
        where = Positions(positions, include_first)
        return self.hook(SetCodes(self, verb, chosen, where, target), where, site, transfer)

    def _site(self, given: Site | None) -> Site:
        site = given if self.site is None else self.site
        if site is None:
            raise ValueError(
                "This dictionary was made from a plain tensor, so it knows no site. Pass site= to the verb, "
                "or set its .site."
            )
        return site
