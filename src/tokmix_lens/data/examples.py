"""The small data set that ships with the package."""

from pathlib import Path

import pandas as pd

from tokmix_lens.data.labelled import read_labelled


def sentiment_examples() -> pd.DataFrame:
    """Short opinions, model-written and model-labelled `positive` or `negative`.

    They come in pairs on one subject, which share a `group`, so that the subject says nothing of the label.
    """
    return read_labelled(Path(__file__).with_name("sentiment.csv"))
