"""Match the codes of one dictionary with those of another."""

from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from tokmix_lens.activations.rows import Activations
from tokmix_lens.core.checks import check_count
from tokmix_lens.core.kernels import product
from tokmix_lens.dictionaries.dictionary import Codes, Dictionary
from tokmix_lens.dictionaries.reconstruction_error import outsized_among
from tokmix_lens.evals.captured_inputs import codes_of
from tokmix_lens.stats.correlation import unit_columns

_ENTRIES_AT_ONCE = 2**27


@torch.no_grad()
def align(
    a: Dictionary,
    b: Dictionary,
    acts: Any,
    codes: Codes | None = None,
    *,
    max_rows: int = 8192,
    seed: int = 0,
) -> pd.DataFrame:
    """For each code of `a`, the code of `b` whose values follow it most closely.

    The match is chosen on half of the rows and scored on the rest, since among thousands of codes one
    correlates by chance.

    Args:
        a: Any dictionary.
        b: Another at the same site. Pass a control here to see what chance gives.
        acts: Activations or a tensor, of which up to `max_rows` are drawn. Outsized ones are left out.
        codes: By default all of `a`'s.
        max_rows: The most rows to use.
        seed: Fixes the draw.

    Returns:
        `code`; its `match`, which is missing for a code that never varies; their held-out `correlation`,
        signed; and the `cosine` of their `vectors`.
    """
    if len(acts) < 8:
        raise ValueError(f"Aligning needs at least 8 rows, but has {len(acts)}. Capture more.")
    chosen = torch.arange(a.n_codes) if codes is None else torch.tensor(a.check_codes(codes))
    order = torch.randperm(len(acts), generator=torch.Generator().manual_seed(seed))
    drawn = order[: max(8, check_count("max_rows", max_rows))].sort().values
    halves = [acts[half] for half in drawn[~outsized_among(a, acts[drawn])].chunk(2)]
    device, match, found = b.decoder.device, [], []
    # Of b, a block of codes at a time would need every row encoded again, so its codes are held whole.
    theirs = [unit_columns(codes_of(b, half)) for half in halves]
    for block in chosen.split(max(1, _ENTRIES_AT_ONCE // max(b.n_codes, len(drawn)) // 4)):
        own = [unit_columns(a.encode(half, block).to(device)) for half in halves]
        strength, best = product(own[0].T, theirs[0]).abs_().max(dim=1)
        match.append(torch.where(strength > 0, best, -1).cpu())
        found.append((own[1] * theirs[1][:, best]).sum(dim=0).cpu())
    matched = torch.cat(match)
    cosine = (_vectors(a, chosen, acts) * _vectors(b, matched, acts)).sum(dim=1)
    table = pd.DataFrame(
        {"match": pd.array(matched.numpy(), "Int64"), "correlation": torch.cat(found), "cosine": cosine}
    )
    return table.where(table["match"] >= 0).set_index(pd.Index(chosen.numpy(), name="code")).reset_index()


def _vectors(dictionary: Dictionary, codes: Tensor, acts: Any) -> Float[Tensor, "k d_model"]:
    """The codes' vectors at length 1, as the activations' model sees them."""
    vectors = dictionary.vectors[codes].cpu().float()
    if isinstance(acts, Activations):
        conversion = dictionary.conversion_for(acts)
        vectors = acts.origin.as_seen(conversion.differences_back(vectors) if conversion else vectors)
    return normalize(vectors, dim=1)
