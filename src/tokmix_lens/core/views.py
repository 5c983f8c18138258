"""Notebook views and HTML pages: plain data filled into templates, which escape every value."""

import functools
import os
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from tokmix_lens.core import saving
from tokmix_lens.core.model_names import shareable_name
from tokmix_lens.core.origin import Origin

_TOKENS_SHOWN = 25
_MARK = b'<meta name="generator" content="tokmix_lens">'


def _number(value: Any) -> Any:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, Real) and not isinstance(value, Integral):
        return f"{value:,.0f}" if 1000 <= abs(float(value)) < 1e9 else f"{value:.3g}"
    return value.hex() if isinstance(value, bytes) else value


def _shade(share: float) -> str:
    """Blue for up to 1 and orange for down to -1, see-through so that it suits a dark theme too."""
    return f"rgba({'31,111,235' if share > 0 else '232,89,12'},{0.55 * min(abs(share), 1):.2f})"


@functools.cache  # Not a constant, which nnsight would have to pickle to send a hook to a server.
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("tokmix_lens.core")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.filters |= {"number": _number, "percent": "{:.1%}".format, "shade": _shade}
    return templates


class View:
    """Something to look at. It shows itself at the end of a notebook cell, and `save` writes it as a page.

    Attributes:
        table: The figures or texts that it shows.
    """

    def __init__(self, html: Markup, table: pd.DataFrame | None = None) -> None:
        self.html, self.table = html, table

    def _repr_html_(self) -> str:
        style = _templates().get_template("style.css").render()
        # Without these classes, a notebook would read the text between two dollar signs as mathematics.
        return f'<style>{style}</style><div class="tml tex2jax_ignore mathjax_ignore">{self.html}</div>'

    def __repr__(self) -> str:
        return self.html.striptags() if self.table is None else self.table.to_string(max_rows=60)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a page that needs no network. It replaces an earlier page of ours, and no other file."""
        return write_page(path, "page.html", title=Path(path).stem, sections=[("", [self.html], None)])


class Summarised:
    """Something that shows its `summary` when it ends a notebook cell."""

    def summary(self) -> View:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def fragment(macro: str, *args: Any, **kwargs: Any) -> Markup:
    """One of the macros in `views.html`, filled in."""
    return getattr(_templates().get_template("views.html").module, macro)(*args, **kwargs)


def check_page(path: str | os.PathLike[str]) -> Path:
    """Refuse a path that can't take a page, or that holds something else than an earlier one."""
    target = Path(path).expanduser()
    if target.suffix.lower() not in (".html", ".htm") or not target.parent.is_dir():
        raise ValueError(f"Wanted an .html file in an existing folder, but got {target}.")
    if target.exists():
        with target.open("rb") as file:
            if _MARK not in file.read(200):
                raise FileExistsError(f"{target} exists and is not a page of ours. Choose another path.")
    return target


def write_page(path: str | os.PathLike[str], template: str, **values: Any) -> Path:
    """Write a page whole or not at all."""
    target = check_page(path)
    saving.write_file(target, _templates().get_template(template).render(**values).encode(errors="replace"))
    return target


def chips(tokens: pd.DataFrame, by: str = "weight", largest: float | None = None) -> dict[str, Any]:
    """Tokens as the template wants them, shaded by one column."""
    largest = largest or tokens[by].abs().max()
    shown = tokens[:_TOKENS_SHOWN].to_dict("records")
    for row in shown:
        bare = row["token"].lstrip(" ")
        row["token"] = "\u2423" * (len(row["token"]) - len(bare)) + bare
        row["colour"] = _shade(0.2 * (1 if row[by] > 0 else -1) + 0.8 * row[by] / largest)
    return {"shown": shown, "more": len(tokens) - len(shown)}


def place(origin: Origin | None, site: Any) -> str:
    """Such as `gpt2, site 7`. Pages get shared, so a local model's folder is named without its path."""
    where = "no site yet" if site is None else f"site {site}"
    model = origin and shareable_name(origin.model)
    return f"{model}, {where}" if model else where
