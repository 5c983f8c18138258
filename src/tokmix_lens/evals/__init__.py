"""The ConCA paper's evaluations, over any `Dictionary`.

Each returns a row for each `metric`, with its `value`, a 95% interval from `low` to `high`, and the number
`n` of concepts, texts or tasks that the interval is over; with fewer than five tasks it is over their test
rows. `detail=True` gives a row for each concept, text or task instead.
"""

from tokmix_lens.evals.captured_inputs import ConceptRows, TaskRows, capture_pairs, capture_tasks
from tokmix_lens.evals.code_matching import align
from tokmix_lens.evals.diagnostics import diversity, sufficiency, tsne
from tokmix_lens.evals.fidelity import fidelity
from tokmix_lens.evals.pair_metrics import mpc, pair_auc, rank_fraction
from tokmix_lens.evals.reconstruction import reconstruction
from tokmix_lens.evals.task_metrics import few_shot, shifted, sparse_probing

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
