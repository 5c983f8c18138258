"""The probing tasks of Kantamneni et al. (2025), read from the files inside the `sae-probes` package."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd

from tokmix_lens.data.tasks import without_repeats

# Its training set keeps GLUE's numbers, where 1 is "not entailed". Here "1" stands for "entailed".
_SHIFTED_LABELS = {"90_glue_qnli": {"1": "0", "not_entailment": "1"}}


def sae_probes_tasks() -> dict[str, Any]:
    """The 113 two-class tasks as tables, and the 8 shifted ones as `(train, test)`, ready for `tasks=`.

    Each prompt appears once, and one that has both labels is left out.
    """
    spec = find_spec("sae_probes")  # Importing it would need its own, older dependencies.
    if spec is None or spec.origin is None:
        raise FileNotFoundError(
            "These tasks are in the sae-probes package, which is not installed. Only its data is needed: "
            "pip install --no-deps sae-probes"
        )
    folder = Path(spec.origin).parent / "data"
    listed = pd.read_csv(folder / "probing_datasets_MASTER.csv.zst")
    files = listed["Dataset save name"][listed["Data type"] == "Binary Classification"]
    tasks: dict[str, Any] = {Path(file).stem: _read(folder / f"{file}.zst") for file in files}
    for path in sorted((folder / "OOD data").glob("*_OOD.csv.zst")):
        name, test = path.name.removesuffix("_OOD.csv.zst"), _read(path)
        tasks[f"{name}, shifted"] = tasks[name], test.replace({"label": _SHIFTED_LABELS.get(name, {})})
    return tasks


def _read(path: Path) -> pd.DataFrame:
    table = pd.read_csv(path, usecols=["prompt", "target"], dtype=str, keep_default_na=False)
    return without_repeats(table.rename(columns={"prompt": "text", "target": "label"}))
