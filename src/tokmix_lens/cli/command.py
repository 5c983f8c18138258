"""What all commands do alike: `--json`, a tilde in `--out`, and messages that name options."""

import io
import os
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from tokmix_lens.core.messages import WORDINGS, as_keyword

STOPPED = 130
"""The exit status after Ctrl-C."""


class Command(TyperCommand):
    """Runs a function that prints its results, and returns them as the dict that `--json` prints instead.

    If that dict says that the work is not `finished`, the command exits as stopped.
    """

    def invoke(self, ctx: Any) -> int:
        wants_json = ctx.params["as_json"]
        if ctx.params.get("out"):  # A shell leaves the tilde in --out=~/x, and the checks need the real path.
            ctx.params["out"] = Path(os.path.expanduser(ctx.params["out"]))
        WORDINGS.append(self._as_option)
        try:
            with redirect_stdout(io.StringIO()) if wants_json else nullcontext():
                result = super().invoke(ctx)
        finally:
            WORDINGS.pop()
        if wants_json and result:
            from tokmix_lens.core.save_table import as_json

            print(as_json(result))
        return 0 if result.get("finished", True) else STOPPED

    def _as_option(self, name: str, value: Any) -> str:
        """An argument of the library as this command's option, or as a keyword if it has no such option."""
        option = "--" + name.replace("_", "-")
        if not any(option in parameter.opts for parameter in self.params):
            return as_keyword(name, value)
        return option if value is True else as_keyword(option, value)
