"""The ConCA paper's evaluations, over any `Dictionary`.

Each returns a row for each `metric`, with its `value`, a 95% interval from `low` to `high`, and the number
`n` of concepts, texts or tasks that the interval is over; with fewer than five tasks it is over their test
rows. `detail=True` gives a row for each concept, text or task instead.
"""

from tokmix_lens.evals.alignment import align
from tokmix_lens.evals.concepts import mpc, pair_auc, rank_fraction
from tokmix_lens.evals.diagnostics import diversity, sufficiency, tsne
from tokmix_lens.evals.inputs import ConceptRows, TaskRows, capture_pairs, capture_tasks
from tokmix_lens.evals.probing import few_shot, shifted, sparse_probing
from tokmix_lens.evals.rebuilding import reconstruction
from tokmix_lens.evals.splicing import fidelity

__all__ = [
    "ConceptRows",
    "TaskRows",
    "align",
    "capture_pairs",
    "capture_tasks",
    "diversity",
    "few_shot",
    "fidelity",
    "mpc",
    "pair_auc",
    "rank_fraction",
    "reconstruction",
    "shifted",
    "sparse_probing",
    "sufficiency",
    "tsne",
]
