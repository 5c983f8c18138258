"""The folder of a long study, which keeps what is done so that a stopped run goes on."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tokmix_lens.core import saving
from tokmix_lens.core.messages import listing
from tokmix_lens.core.origin import Origin

_KIND = "study"
_TABLE_VERSION = 2  # Raise it whenever a kept table's columns, method or split change.
Settings = dict[str, Any]


class StudyFolder:
    """Results by name. Get one from `opened`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def kept(
        self, name: str, compute: Callable[..., pd.DataFrame], /, *args: Any, **kwargs: Any
    ) -> pd.DataFrame:
        """The table of this name. `compute` gets the other arguments, and runs only if it isn't there yet."""
        path = self.folder / "scores" / f"{name}-v{_TABLE_VERSION}.json"
        if not path.exists():
            content = json.dumps(compute(*args, **kwargs).to_dict("list")).encode()
            path.parent.mkdir(exist_ok=True)
            saving.write_file(path, content)
        try:
            return pd.DataFrame(dict(json.loads(path.read_bytes())))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{path} is damaged: it is cut short, or is not a table. Delete that file and run the study "
                "again, which computes only what is missing."
            ) from error


@contextmanager
def opened(
    path: str | os.PathLike[str],
    origin: Origin,
    settings: Settings,
    tidy: Callable[[Settings], Settings] = dict,
) -> Iterator[StudyFolder]:
    """Hold a new folder, or one that was made with this model and these settings.

    `tidy` puts the folder's settings in the form of these, where the same ones can be written in two ways.
    """
    folder = Path(path).expanduser()
    record = folder / "settings"
    if folder.is_file() or (folder.exists() and any(folder.iterdir()) and not record.exists()):
        raise FileExistsError(f"{folder} exists and is not an earlier study. Choose a new or empty folder.")
    now = json.loads(json.dumps(settings | {"dtype": origin.dtype, "weights": origin.processing}))
    with saving.locked(record, _KIND):
        if not (record / saving.MANIFEST).exists():
            saving.write(record, saving.Saved(_KIND, now | {"origin": origin.to_json()}, {}))
        was = tidy(saving.read(record, _KIND).fields)
        remedy = "Repeat its settings, or choose another folder."
        Origin.from_json(was["origin"]).check_model(origin, f"The study in {folder}", remedy)
        if changed := [name for name in now if was.get(name) != now[name]]:
            raise FileExistsError(f"{folder} holds a study with other {listing(changed)}. {remedy}")
        yield StudyFolder(folder)


def digest(value: Any) -> str:
    """A hash of texts, tables and arrays, however nested."""
    return hashlib.sha256(json.dumps(value, default=_plain).encode()).hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()
    return value.item() if isinstance(value, np.generic) else value.to_csv(index=False)
