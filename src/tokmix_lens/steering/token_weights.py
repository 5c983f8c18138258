"""Change the weights of a mixture's tokens."""

import math
from collections.abc import Mapping
from numbers import Real

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tokmix_lens.core.messages import listing
from tokmix_lens.core.origin import Origin
from tokmix_lens.core.unembedding import Unembedding, as_head, check_head


def reweight(
    vector: Float[Tensor, "d_model"],
    tokens: pd.DataFrame | None,
    factors: Mapping[str | int, float],
    head: Unembedding,
    origin: Origin | None,
) -> tuple[Float[Tensor, "d_model"], pd.DataFrame]:
    """The vector and the table of tokens, once these tokens' weights are multiplied."""
    if tokens is None:
        raise ValueError("This direction is not a mixture of tokens. Make it one with decompose first.")
    head = as_head(head)
    check_head(head, origin, "This direction")
    atoms, weights = head.atoms_at(tokens["token_id"], origin), torch.tensor(tokens["weight"].to_numpy(float))
    if (weights @ atoms - vector.detach().cpu()).norm() > 0.02 * vector.norm().item():
        raise ValueError(
            f"This direction's tokens don't add up to its vector in this head (basis {head.basis!r}). Pass "
            "the head that it was made with or, if the vector has been trained, decompose it again."
        )
    for name, factor in factors.items():
        found = torch.tensor((tokens["token" if isinstance(name, str) else "token_id"] == name).to_numpy())
        if not found.any():
            raise ValueError(
                f"{name!r} is not among this mixture's tokens, {listing(tokens['token'], 20)}. A leading "
                "space is part of a token."
            )
        if not isinstance(factor, Real) or not math.isfinite(factor):
            raise ValueError(f"The factor for {name!r} must be a finite number, but is {factor!r}.")
        weights[found] *= float(factor)
    if not weights.any():
        raise ValueError("No token would be left. Keep at least one.")
    kept = tokens.assign(weight=weights.numpy())
    return weights @ atoms, kept[kept["weight"] != 0].reset_index(drop=True)
