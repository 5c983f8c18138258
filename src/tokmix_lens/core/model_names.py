"""A model's name as it may be written to a file that users share."""

import os
import re

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_IN_HUB_CACHE = re.compile(r"models--([^/\\]+)[/\\]snapshots[/\\]")


def shareable_name(name: str) -> str:
    """A Hub id as it is; for a local folder, of any system, only the folder's own name."""
    if cached := _IN_HUB_CACHE.search(name):
        return cached[1].replace("--", "/")
    if _HUB_ID.fullmatch(name) and not os.path.exists(name):
        return name
    return re.split(r"[/\\]", name.rstrip("/\\"))[-1]
