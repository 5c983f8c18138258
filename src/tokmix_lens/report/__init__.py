"""Figures, notebook views and pages. Users' text is escaped everywhere, and nothing needs a network."""

from tokmix_lens.report import plots as plots
