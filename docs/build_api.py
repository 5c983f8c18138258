"""Write api.md from the docstrings: python docs/build_api.py."""

import inspect
from pathlib import Path

import tokmix_lens as tml

PAGE = Path(__file__).with_name("api.md")


def signature(function):
    found = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for name, p in found.parameters.items() if name != "self"]
    return str(found.replace(parameters=kept, return_annotation=found.empty))


def members(thing):
    """A class's own. ConCA's include those that it shares with the dense controls."""
    if thing is tml.ConCA:
        return vars(thing) | {name: getattr(thing, name) for name in ("level", "measure_levels", "quantiles")}
    return vars(thing) if inspect.isclass(thing) else {}


def entry(name, thing, level):
    lines = [f"{'#' * level} `{name}`", ""]
    call = (
        name.rpartition(".")[2] + signature(thing.__init__ if inspect.isclass(thing) else thing)
        if callable(thing)
        else None
    )
    lines += ["```text", call, "```", ""] if call else []
    for line in inspect.getdoc(thing).splitlines():
        if line.endswith(":") and line[:-1] in ("Args", "Returns", "Raises", "Attributes", "Example"):
            lines += [f"**{line[:-1]}**", ""]
        elif line.startswith("    ") and (key := line[4:].partition(": ")[0]).lstrip("*").isidentifier():
            lines.append(f"- `{key}`: {line.partition(': ')[2]}")
        else:
            lines.append(line.removeprefix("    "))
    for member, value in members(thing).items():
        if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)) and value.__doc__:
            lines += ["", entry(f"{name}.{member}", value, level + 1)]
    return "\n".join(lines).rstrip()


def build():
    parts = ["# API reference", "Built from the docstrings by `docs/build_api.py`."]
    for name in sorted(tml.__all__, key=str.casefold):
        thing = getattr(tml, name)
        parts.append(entry(name, thing, 2))
        if inspect.ismodule(thing):
            parts += [entry(f"{name}.{member}", getattr(thing, member), 3) for member in thing.__all__]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build(), encoding="utf-8")
