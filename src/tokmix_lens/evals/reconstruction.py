"""How well a dictionary rebuilds activations, and how many codes it uses."""

import numpy as np
import pandas as pd
import torch

from tokmix_lens.activations.rows import Activations, RowsLike
from tokmix_lens.dictionaries.dictionary import Dictionary
from tokmix_lens.dictionaries.reconstruction_error import batches_for, row_errors
from tokmix_lens.evals.item_scores import scores, summarised


@torch.no_grad()
def reconstruction(
    dictionary: Dictionary, acts: RowsLike, *, batch_size: int = 1024, detail: bool = False
) -> pd.DataFrame:
    """The error in three units, and `l0` for a sparse dictionary. Intervals are over texts.

    `mse` is a row's squared error summed over dimensions, `error_norm` the length of its error, both in raw
    units; `fvu` is `mse` as a share of the variance about the mean. Rows that are over four times as long as
    the median are left out of all these. If there are any, `outsized_rows` is their share.
    """
    errors, outsized = (part.numpy() for part in row_errors(dictionary, acts, batch_size))
    owners = acts.rows["text"].to_numpy() if isinstance(acts, Activations) else np.arange(len(outsized))
    (error, variance), (text, names) = errors, pd.factorize(owners[~outsized])
    n_rows = np.bincount(text)
    tables = [
        scores("mse", names, np.bincount(text, error), n_rows),
        scores("error_norm", names, np.bincount(text, np.sqrt(error)), n_rows),
        scores("fvu", names, np.bincount(text, error), np.bincount(text, variance)),
    ]
    if dictionary.sparse:
        batches = batches_for(dictionary, acts, batch_size)
        active = torch.cat([dictionary.encode_rows(rows).count_nonzero(dim=1) for rows in batches])
        tables.append(scores("l0", names, np.bincount(text, active.cpu().numpy()[~outsized]), n_rows))
    if outsized.any():
        text, names = pd.factorize(owners)
        tables.append(scores("outsized_rows", names, np.bincount(text, outsized), np.bincount(text)))
    return summarised(pd.concat(tables), detail)
