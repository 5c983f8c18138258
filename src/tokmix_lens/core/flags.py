"""Check options that are either on or off."""

from typing import Any

import numpy as np


def check_flags(**flags: Any) -> None:
    """Refuse anything but True and False, since a string or a dict would count as True in silence."""
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            hint = " For a system prompt, pass each text as a list of messages." if name == "chat" else ""
            raise TypeError(f"{name} must be True or False, but is {value!r:.80}.{hint}")
