"""Keep scores in a study's folder, apart from any that were kept when they meant something else."""

from collections.abc import Callable

import pandas as pd

from tokmix_lens.studies.study_folder import Workspace

_MEANING = 2  # Raise it whenever a kept table's columns, method or split change.


def kept_scores(workspace: Workspace, name: str, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    """The table of this name, computed only if it is not there yet in today's meaning."""
    return workspace.kept(f"{name}-v{_MEANING}", compute)
