"""The training step without the `[batch, n_codes]` array.

With `x = [h; 1]`, each norm's output can be written `inputs @ atoms.T`, where `inputs` rescales or centres
`x` and `atoms` centres or rescales the encoder. The reconstruction is then `inputs @ M` plus a constant,
with `M = atoms.T @ (gain * decoder)` of about `d_model` squared. Only the penalty needs codes, and gets
them tile by tile. All gradients are written by hand.
"""

from collections.abc import Iterable
from functools import partial, reduce

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from tokmix_lens.conca.config import EPSILON, ConCAConfig
from tokmix_lens.conca.objective import Batch, Weights
from tokmix_lens.conca.surrogate_penalties import penalty, slope
from tokmix_lens.core.kernels import product

_TILE = {"cpu": (1024, 1024)}
"""Codes and rows at a time: on a CPU what stays in the cache, and elsewhere enough to fill the device."""
_LARGE_TILE = (32768, 2048)


def _tiles(start: int, stop: int, size: int) -> list[slice]:
    """Cut a range into slices of at most `size`."""
    return [slice(i, min(i + size, stop)) for i in range(start, stop, size)]


class _RowNorm:
    """LayerNorm over some codes. A row's variance is `x @ C @ x`, with `C` the atoms' covariance."""

    def __init__(self, encoder: Tensor, codes: list[slice], batch: Batch, half: bool) -> None:
        self.encoder, self.tiles, self.whole = encoder, codes, slice(codes[0].start, codes[-1].stop)
        self.size, self.times = self.whole.stop - self.whole.start, partial(product, half=half)
        self.mean = encoder[self.whole].mean(dim=0)
        form = _total(self.times(atoms.T, atoms) for atoms in map(self.atoms, codes)) / self.size
        x = pad(batch.rows, (0, 1), value=1.0)
        self.inputs = x.mul_((torch.linalg.vecdot(self.times(x, form), x)[:, None] + EPSILON).rsqrt())

    def atoms(self, tile: slice) -> Float[Tensor, "tile d_model+1"]:
        return self.encoder[tile] - self.mean

    def start_backward(self, by_log_scale: Float[Tensor, "n"]) -> None:
        """Take the loss's slope in the logarithm of each row's scale."""
        self.by_form = self.times(self.inputs.T, self.inputs * by_log_scale[:, None]) / -self.size

    def backward(self, tile: slice, atoms: Tensor, gradient: Tensor, along: Float[Tensor, "tile"]) -> None:
        """Turn the gradient of these atoms into the encoder's, in place. `along` is their dot product."""
        gradient += self.times(atoms, self.by_form)

    def finish_backward(self, gradient: Float[Tensor, "n_codes d_model+1"]) -> None:
        gradient[self.whole] -= gradient[self.whole].mean(dim=0)


class _CodeNorm:
    """BatchNorm. A code's variance is `w @ S @ w`, with `S` the batch's covariance."""

    def __init__(self, encoder: Tensor, codes: list[slice], batch: Batch, half: bool) -> None:
        assert batch.moments is not None
        self.encoder, self.tiles = encoder, codes
        mean, covariance = batch.moments
        self.inputs, covariance = pad(batch.rows - mean, (0, 1)), pad(covariance, (0, 1, 0, 1))
        self.spread = {tile.start: product(encoder[tile], covariance, half) for tile in codes}
        variance = torch.cat([torch.linalg.vecdot(self.spread[tile.start], encoder[tile]) for tile in codes])
        self.scale = (variance[:, None] + EPSILON).rsqrt()

    def atoms(self, tile: slice) -> Float[Tensor, "tile d_model+1"]:
        return self.encoder[tile] * self.scale[tile]

    def start_backward(self, by_log_scale: Float[Tensor, "n"]) -> None:
        """Rows are not scaled."""

    def backward(self, tile: slice, atoms: Tensor, gradient: Tensor, along: Float[Tensor, "tile"]) -> None:
        scale = self.scale[tile]
        gradient.addcmul_(self.spread[tile.start], scale * along[:, None], value=-1).mul_(scale)

    def finish_backward(self, gradient: Float[Tensor, "n_codes d_model+1"]) -> None:
        """Codes share nothing."""


@torch.no_grad()
def collapsed_step(
    weights: Weights, batch: Batch, config: ConCAConfig, out: Weights, half: bool = False
) -> Float[Tensor, "2"]:
    """The same as `plain_step`, for LayerNorm, GroupNorm and BatchNorm."""
    encoder, gain, shift, decoder, offset = weights
    times = partial(product, half=half)
    size, kind = config.width // max(1, config.n_groups), _RowNorm if config.n_groups else _CodeNorm
    n_codes, n_rows = _TILE.get(encoder.device.type, _LARGE_TILE)
    norms = [kind(encoder, _tiles(i, i + size, n_codes), batch, half) for i in range(0, config.width, size)]

    def penalise(norm: _RowNorm | _CodeNorm, by_log_scale: Float[Tensor, "n"]) -> Float[Tensor, ""]:
        """The summed penalty of one norm's codes.

        Its gradient is added to `out.shift` and `by_log_scale`. That of `gain * atoms` starts `out.encoder`.
        """
        weight, total = config.alpha / config.n_penalised, by_log_scale.new_zeros(())
        for tile in norm.tiles:
            atoms, gradient = norm.atoms(tile).mul_(gain[tile, None]), out.encoder[tile].zero_()
            for rows in _tiles(0, batch.n_penalised, n_rows):
                unshifted = times(atoms, norm.inputs[rows].T)
                z = unshifted + shift[tile, None]
                total += penalty(config.surrogate, z).sum()
                slopes = slope(config.surrogate, z)
                out.shift[tile].add_(slopes.sum(dim=1), alpha=weight)
                by_log_scale[rows].add_(unshifted.mul_(slopes).sum(dim=0), alpha=weight)
                gradient.add_(times(slopes, norm.inputs[rows]), alpha=weight)
        return total

    parts = [
        times(norm.inputs, _total(times(norm.atoms(t).mul_(gain[t, None]).T, decoder[t]) for t in norm.tiles))
        for norm in norms
    ]
    residual = _total([shift @ decoder + offset - batch.rows, *parts])
    error = torch.linalg.vecdot(residual, residual).sum() / config.batch_size
    by_output = residual.mul_(2 / config.batch_size)
    torch.sum(by_output, dim=0, out=out.offset)
    torch.mv(decoder, out.offset, out=out.shift)

    cost = error.new_zeros(())
    for norm, part in zip(norms, parts, strict=True):
        by_log_scale = torch.linalg.vecdot(by_output, part)
        cost += penalise(norm, by_log_scale)
        norm.start_backward(by_log_scale)
        by_map = times(norm.inputs.T, by_output)
        for tile in norm.tiles:
            atoms, gradient, gains = norm.atoms(tile), out.encoder[tile], gain[tile, None]
            gradient += times(decoder[tile], by_map.T)
            torch.linalg.vecdot(gradient, atoms, out=out.gain[tile])
            norm.backward(tile, atoms, gradient.mul_(gains), out.gain[tile] * gain[tile])
            torch.mul(times(atoms, by_map), gains, out=out.decoder[tile]).addr_(shift[tile], out.offset)
        norm.finish_backward(out.encoder)
    return torch.stack([error, cost / config.n_penalised])


def _total(terms: Iterable[Tensor]) -> Tensor:
    """The sum, gathered in the first term."""
    return reduce(Tensor.add_, terms)
