"""How well a dictionary rebuilds activations, and how many codes it uses."""

import numpy as np
import pandas as pd
import torch

from tokmix_lens.activations.rows import Activations
from tokmix_lens.dictionaries.dictionary import Dictionary, Inputs
from tokmix_lens.dictionaries.row_errors import batches_for, row_errors
from tokmix_lens.evals.item_scores import scores, summarised


@torch.no_grad()
def reconstruction(
    dictionary: Dictionary, acts: Inputs, *, batch_size: int = 1024, detail: bool = False
) -> pd.DataFrame:
    """The error in three units, and `l0` for a sparse dictionary. Intervals are over texts.

    `mse` is a row's squared error summed over dimensions, `error_norm` the length of its error, both in raw
    units; `fvu` is `mse` as a share of the variance about the mean. Rows that are over four times as long as
    the median are left out of all these. If there are any, `outsized_rows` is their share.
    """
    errors, outsized = (part.numpy() for part in row_errors(dictionary, acts, batch_size))
    owners = acts.rows["text"].to_numpy() if isinstance(acts, Activations) else np.arange(len(outsized))
    (error, variance), (text, names) = errors, pd.factorize(owners[~outsized])
    by_row = {"mse": error, "error_norm": np.sqrt(error), "fvu": error}
    if dictionary.sparse:
        counts = [
            dictionary.encode_rows(rows).count_nonzero(dim=1)
            for rows in batches_for(dictionary, acts, batch_size)
        ]
        by_row["l0"] = torch.cat(counts).cpu().numpy()[~outsized]
    tables = [
        scores(
            metric, names, np.bincount(text, values), np.bincount(text, variance if metric == "fvu" else None)
        )
        for metric, values in by_row.items()
    ]
    if outsized.any():
        text, names = pd.factorize(owners)
        tables.append(scores("outsized_rows", names, np.bincount(text, outsized), np.bincount(text)))
    return summarised(pd.concat(tables), detail)
