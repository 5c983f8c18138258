"""A ConCA dictionary, ready for raw activations."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad

from tokmix_lens.activations.rows import StreamRows
from tokmix_lens.conca.config import EPSILON, ConCAConfig
from tokmix_lens.core import saving
from tokmix_lens.core.kernels import product
from tokmix_lens.core.origin import Origin
from tokmix_lens.core.site import Site
from tokmix_lens.dictionaries.autoencoder import CodeValues
from tokmix_lens.dictionaries.clamping import Readout, RowScales
from tokmix_lens.dictionaries.dense_dictionary import CODES_AT_ONCE, DenseDictionary

KIND = "conca"
_WEIGHTS = ("centre", "encoder", "bias", "gain", "shift", "decoder", "offset")
_MEASURED = ("code_quantiles", "code_vectors")


def normalise_groups(z: Float[Tensor, "*batch n_codes"], n_groups: int) -> Float[Tensor, "*batch n_codes"]:
    """LayerNorm within each of `n_groups` runs of codes. With none, the codes stay as they are."""
    if not n_groups:
        return z
    grouped = rearrange(z, "... (group code) -> ... group code", group=n_groups)
    normalised = layer_norm(grouped, grouped.shape[-1:], eps=EPSILON)
    return rearrange(normalised, "... group code -> ... (group code)")


class _Collapsed(NamedTuple):
    """For each group of codes, two small matrices that stand in for all its weights."""

    means: Float[Tensor, "groups d_model+1"]
    forms: Float[Tensor, "groups d_model+1 d_model+1"]
    maps: Float[Tensor, "groups d_model+1 d_model"]
    offset: Float[Tensor, "d_model"]


class ConCA(DenseDictionary):
    """Codes `gain * R((h - centre) @ encoder.T + bias) + shift`, decoded as `z @ decoder + offset`.

    `train_conca` makes one, and `load` reads one. `R` is LayerNorm or GroupNorm. BatchNorm's statistics and
    the scaling of the inputs are folded into the weights and Dropout is gone, so a row's codes never depend
    on its batch or on the module's mode.

    Attributes:
        config: How it was trained.
        step: The steps that it has had: `config.steps`, unless the run was stopped.
    """

    centre: Float[Tensor, "d_model"]
    encoder: Float[Tensor, "n_codes d_model"]
    bias: Float[Tensor, "n_codes"]
    gain: Float[Tensor, "n_codes"]
    shift: Float[Tensor, "n_codes"]
    offset: Float[Tensor, "d_model"]

    def __init__(
        self,
        config: ConCAConfig,
        tensors: dict[str, Tensor],
        origin: Origin | None,
        site: Site | None = None,
        step: int = 0,
    ) -> None:
        super().__init__(origin, site)
        self.config, self.step, self.finished = config, step, step >= config.steps
        self.n_groups = max(1, config.n_groups)
        for name in _WEIGHTS:
            self.register_parameter(name, nn.Parameter(tensors[name].contiguous(), requires_grad=False))
        self.code_quantiles, self.code_vectors = map(tensors.get, _MEASURED)  # type: ignore[assignment]
        self.resumable: dict[str, Any] | None = None
        self._cache: tuple[Any, list[float], _Collapsed] | None = None
        self.eval()

    def encode_rows(self, rows: StreamRows, codes: list[int] | None = None) -> CodeValues:
        if codes is not None:
            return self.readout(codes).read(rows)
        z = product(rows - self.centre, self.encoder.T) + self.bias
        return torch.addcmul(self.shift, normalise_groups(z, self.config.n_groups), self.gain)

    def decode_rows(self, z: CodeValues) -> StreamRows:
        return product(z, self.decoder) + self.offset

    def reconstruct_rows(self, rows: StreamRows) -> StreamRows:
        if self.config.n_groups * self.d_model >= self.n_codes:  # The collapsed form would be the larger one.
            return super().reconstruct_rows(rows)
        _, forms, maps, result = self._collapsed()
        x = pad(rows - self.centre, (0, 1), value=1.0)
        for group, mapping in enumerate(maps):
            part = product(x, mapping)
            if self.config.n_groups:
                variance = (product(x, forms[group]) * x).sum(dim=1, keepdim=True).clamp(min=0)
                part = part * (variance + EPSILON).rsqrt()
            result = result + part
        return result

    def readout(self, codes: list[int]) -> Readout:
        gain, weight, bias = self.gain[codes], self.encoder[codes], self.bias[codes]
        if not self.config.n_groups:
            return Readout(self.centre, gain[:, None] * weight, gain * bias, self.shift[codes])
        group_of_code = torch.tensor(codes, device=gain.device) // self._group_size
        groups, group = group_of_code.unique(return_inverse=True)
        mean = self._collapsed().means[groups][group]
        weight, bias = gain[:, None] * (weight - mean[:, :-1]), gain * (bias - mean[:, -1])
        return Readout(self.centre, weight, bias, self.shift[codes], self._scales(groups), group)

    def refresh(self) -> None:
        if self._cache is not None and self._cache[1] != self._checksums():
            self._cache = None

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a folder that `load` reads. It replaces an earlier save, but not another run's checkpoint."""
        saved, folder = self.to_saved(), Path(path).expanduser()
        if self.resumable is None and (saving.manifest_of(folder).get("fields") or {}).get("resumable"):
            run = saving.read(folder, KIND).tensors
            if not all(torch.equal(run[name], tensor.cpu()) for name, tensor in self.named_parameters()):
                raise FileExistsError(f"{folder} holds a training run's checkpoint. Save to another folder.")
            saved = saving.Saved(KIND, saved.fields | {"resumable": True}, run | saved.tensors)
        return saving.write(folder, saved)

    def to_saved(self) -> saving.Saved:
        fields = {"config": asdict(self.config), "site": self.site, "step": self.step}
        saved = self._to_saved(KIND, **fields, resumable=self.resumable is not None)
        saved.tensors.update({f"run.{name}": tensor for name, tensor in (self.resumable or {}).items()})
        return saved

    @classmethod
    def from_saved(cls, saved: saving.Saved) -> "ConCA":
        _, fields, tensors = saved
        try:
            config = ConCAConfig.from_json(fields["config"])
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"This dictionary is of a variant that is not known ({error}) Upgrade tokmix_lens."
            ) from error
        conca = cls(config, tensors, None, fields["site"], fields["step"])._restore(saved)
        run = {name.removeprefix("run."): t for name, t in tensors.items() if name.startswith("run.")}
        conca.resumable = run or None
        return conca

    def extra_repr(self) -> str:
        steps = f"steps={self.step}" + ("" if self.finished else f" of {self.config.steps}")
        return f"{super().extra_repr()}, {self.config.describe()}, {steps}"

    def _tiles_of_codes(self, rows: StreamRows) -> Iterator[Float[Tensor, "tile n"]]:
        # The scales cost as much as a tile, so all tiles share them.
        rows = rows - self.centre
        columns = rows.T.contiguous()
        scales = [self._scales([g]).with_slopes(rows)[0].T for g in range(self.config.n_groups)]
        for tile in torch.arange(self.n_codes).split(CODES_AT_ONCE):
            readout = self.readout(tile.tolist())
            z = product(readout.weight, columns).add_(readout.bias[:, None])
            if scales:
                z /= torch.cat(scales)[tile // self._group_size]
            yield z.add_(readout.shift[:, None])

    @property
    def _group_size(self) -> int:
        return self.n_codes // self.n_groups

    def _scales(self, groups: Any) -> RowScales:
        return RowScales(self._collapsed().forms[groups], EPSILON)

    def _collapsed(self) -> _Collapsed:
        weights = list(self.parameters())
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in weights):
            return self._collapse()
        stamp = [(w.data_ptr(), w.dtype, w.is_inference() or w._version) for w in weights]
        if self._cache is None or self._cache[0] != stamp:
            with torch.inference_mode(False), torch.no_grad():
                self._cache = stamp, self._checksums(), self._collapse()
        return self._cache[2]

    def _collapse(self) -> _Collapsed:
        means, forms, maps = [], [], []
        for start in range(0, self.n_codes, self._group_size):
            group = slice(start, start + self._group_size)
            atoms = torch.cat([self.encoder[group], self.bias[group, None]], dim=1)
            if self.config.n_groups:
                means.append(atoms.mean(dim=0))
                atoms = atoms - means[-1]
                forms.append(product(atoms.T, atoms) / len(atoms))
            maps.append(product((atoms * self.gain[group, None]).T, self.decoder[group]))
        mean, form = (torch.stack(parts) if parts else self.offset[:0] for parts in (means, forms))
        return _Collapsed(mean, form, torch.stack(maps), self.shift @ self.decoder + self.offset)

    def _checksums(self) -> list[float]:
        """These show an edit through `.data`, which does not change a tensor's version."""
        return [float(total) for w in self.parameters() for total in (w.data.sum(), w.data.norm())]
