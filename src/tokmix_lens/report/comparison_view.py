"""A comparison as a notebook shows it: metrics by dictionaries."""

import pandas as pd

from tokmix_lens.core.views import View, fragment
from tokmix_lens.report.plots.shared_layout import check_table


def comparison_view(table: pd.DataFrame) -> View:
    """Each cell is coloured by the first word of its verdict."""
    check_table(table, ["dictionary", "metric", "unit", "verdict"], "compare")
    table = pd.DataFrame(table).fillna({"verdict": ""})
    names = (table["verdict"] == "control").groupby(table["dictionary"], sort=False).any()
    rows = []
    for metric, own in table.groupby("metric", sort=False):
        cells = {row["dictionary"]: row for row in own.to_dict("records")}
        rows.append((metric, own["unit"].iloc[0], [cells.get(name) for name in names.index]))
    return View(fragment("comparison", list(names.items()), rows))
