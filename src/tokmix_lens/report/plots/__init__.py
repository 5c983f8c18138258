"""A plot for each study. Each takes the study's DataFrame, computes nothing, and returns a Plotly figure.

Bars are 95% intervals. A table with several tasks or solvers gets a panel for each.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
