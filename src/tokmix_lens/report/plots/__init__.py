"""A plot for each study. Each takes the study's DataFrame, computes nothing, and returns a Plotly figure.

Bars are 95% intervals. A table with several tasks or solvers gets a panel for each.
"""

from tokmix_lens.report.plots.dictionary_plots import (
    ablation,
    comparison,
    diversity,
    sufficiency,
    training,
    tsne,
)
from tokmix_lens.report.plots.intervention_plots import patching, steering
from tokmix_lens.report.plots.mixture_plots import (
    accuracy_by_k,
    accuracy_by_layer,
    alignment,
    brain,
    knock_out,
    overlap,
    stability,
    tokens,
)

__all__ = [
    "ablation",
    "accuracy_by_k",
    "accuracy_by_layer",
    "alignment",
    "brain",
    "comparison",
    "diversity",
    "knock_out",
    "overlap",
    "patching",
    "stability",
    "steering",
    "sufficiency",
    "tokens",
    "training",
    "tsne",
]
