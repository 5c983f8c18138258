"""The features of a dictionary that lie nearest to a direction."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from tokmix_lens.core.checks import check_count
from tokmix_lens.core.kernels import product
from tokmix_lens.core.site import parse_site
from tokmix_lens.dictionaries.dictionary import Dictionary
from tokmix_lens.steering.direction import Direction

_TOP = 10


@torch.no_grad()
def nearest_features(direction: Direction, dictionary: Dictionary, n: int = 10) -> pd.DataFrame:
    """The `n` codes whose `vectors` have the largest `cosine` with a direction."""
    space = Space(direction, dictionary)
    best = space.cosines(direction.vector[None])[0].topk(min(check_count("n", n), dictionary.n_codes))
    return pd.DataFrame({"code": best.indices.cpu().numpy(), "cosine": best.values.cpu().numpy()})


class Space:
    """A dictionary's `vectors` at length 1, in a direction's coordinates and as the model sees them."""

    def __init__(self, direction: Direction, dictionary: Dictionary) -> None:
        if not isinstance(direction, Direction) or not isinstance(dictionary, Dictionary):
            raise TypeError(
                f"Wanted a Direction and a Dictionary, but got a {type(direction).__name__} and a "
                f"{type(dictionary).__name__}. For an SAE, use from_sae_lens."
            )
        if direction.site is None and dictionary.site is not None:
            direction = direction.at(dictionary.site)
        self.dictionary, self._origin = dictionary, direction.origin or dictionary.origin
        remedy, vectors = "Use a direction and a dictionary of one site.", dictionary.vectors.float()
        site = dictionary.site if dictionary.site is not None else direction.site
        if direction.origin is not None:
            dictionary.check_origin(direction.origin)
            site = site if site is None else parse_site(site, direction.origin.n_layers)
        if direction.origin and dictionary.origin:
            direction.origin.check_place(dictionary.origin, "This direction", remedy)
            if conversion := direction.origin.conversion_from(dictionary.origin):
                vectors = conversion.differences(vectors)
        if (site, dictionary.d_model) != (direction.site, len(direction.vector)):
            raise ValueError(f"{direction} and {dictionary} differ in site or width. {remedy}")
        self._vectors = self._seen(vectors)

    def _seen(self, vectors: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
        return normalize(self._origin.as_seen(vectors) if self._origin else vectors, dim=1)

    def cosines(self, vectors: Float[Tensor, "n d_model"]) -> Float[Tensor, "n n_codes"]:
        return product(self._seen(vectors.to(self._vectors)), self._vectors.T)

    def best(self, vectors: Float[Tensor, "n d_model"]) -> Float[np.ndarray, "n 2"]:
        """Each vector's largest cosine, and the mean of its ten largest."""
        k = min(_TOP, len(self._vectors))
        top = torch.cat([self.cosines(part).topk(k).values for part in vectors.split(128)])
        return torch.stack([top[:, 0], top.mean(dim=1)], dim=1).double().cpu().numpy()
