"""The small data set that ships with the package."""

from importlib.resources import as_file, files

import pandas as pd

from tokmix_lens.data.labelled import read_labelled


def sentiment_examples() -> pd.DataFrame:
    """Short opinions, model-written and model-labelled `positive` or `negative`.

    They come in pairs on one subject, which share a `group`, so that the subject says nothing of the label.
    """
    with as_file(files("tokmix_lens.data") / "sentiment.csv") as path:
        return read_labelled(path)
