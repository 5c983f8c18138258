"""Draw a reproduction's training curves. Arguments: its curves.csv and the picture. It needs matplotlib."""

import sys

import matplotlib.pyplot as plt
import pandas as pd

curves = pd.read_csv(sys.argv[1])
figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
panels = {"fvu": "Unexplained variance, held out", "penalty": "ConCA's penalty", "l0": "SAEs' active codes"}
for axis, (column, title) in zip(axes, panels.items(), strict=True):
    for i, (name, rows) in enumerate(curves.groupby("dictionary", sort=False)):
        mean = rows.groupby("step")[column].mean()
        axis.plot(mean.index, mean, color=f"C{i}", label=name if column == "fvu" else None)
    axis.set(title=title, xlabel="step", yscale="linear" if column == "penalty" else "log")
figure.legend(loc="outside right center", frameon=False)
figure.savefig(sys.argv[2], dpi=90)
