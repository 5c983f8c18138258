"""Directions as llama.cpp's GGUF control vectors.

The tensor `direction.N` is added to the stream after zero-based block `N`, at every position.
"""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tokmix_lens.core import saving
from tokmix_lens.core.messages import argument, listing
from tokmix_lens.core.model_names import last_name, shareable_name
from tokmix_lens.core.site import parse_site
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.hook_registry import bind
from tokmix_lens.steering.direction import Direction
from tokmix_lens.steering.strength import Steerable, as_directions

_OURS = "tokmix_lens.directions"
_TENSOR = re.compile(r"direction\.(\d+)")
_LARGEST = 2**28


def to_gguf(
    directions: Steerable,
    path: str | os.PathLike[str],
    alpha: float = 4.0,
    *,
    units: str = "norm",
    model: Any = None,
    overwrite: bool = False,
) -> Path:
    """Write a control vector with which `llama.cpp --control-vector` does what `steer(alpha)` does here.

    Args:
        directions: One, or a list with one for each block. llama.cpp can't steer block 0.
        path: A `.gguf` file.
        alpha: With `units`, as in `Direction.steer`. It is built in, and llama.cpp's own scale multiplies it.
        model: Needed only for a direction that has not been measured on its model at its site.
        overwrite: Replace a file that is there.
    """
    import gguf

    target, saved, vectors = Path(path).expanduser(), {}, {}
    if target.suffix.lower() != ".gguf":
        raise ValueError(f"A control vector's name must end in .gguf, but is {target}.")
    saving.check_free(target, overwrite)
    listed = as_directions(directions)
    for direction in listed:
        hook = direction.steer(alpha, units=units)
        bound = None if model is None else bind(host_of(model), hook)
        site, origin = (hook.site, hook.origin) if bound is None else (bound.hook.site, bound.origin)
        if isinstance(site, str) or site < 1 or site in vectors:
            raise ValueError(
                f"llama.cpp adds one vector after each block from 1 on, but these are at "
                f"{listing(each.site for each in listed)}. Fit at a later block, and add up those that share "
                "one."
            )
        if units == "norm" and (origin is None or origin.typical_norm is None):
            raise ValueError(
                f"alpha is relative to a norm that this direction does not know. Pass {argument('model')}, "
                f"or {argument('units', 'raw')}."
            )
        if listed[0].origin and direction.origin:
            direction.origin.check_model(listed[0].origin, "One of these directions", "Export them apart.")
        if len(direction.vector) != len(listed[0].vector) or not alpha:
            raise ValueError("Wanted directions of one width, and an alpha that is not 0.")
        vectors[site] = hook.edit.change(torch.zeros(1), None, origin).detach()
        own = direction.vector.detach().cpu()
        scale = float(vectors[site] @ own / own.square().sum())
        tokens = None if direction.tokens is None else (direction * scale).tokens
        scaled = Direction(vectors[site], site, origin=origin, name=direction.name, tokens=tokens)
        saved[site] = scaled.to_saved().fields

    hint = last_name(shareable_name(listed[0].origin.model)) if listed[0].origin else "unknown"
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder) / "draft", "controlvector")
        writer.add_string("controlvector.model_hint", hint)
        writer.add_uint32("controlvector.layer_count", len(vectors))
        writer.add_string(_OURS, json.dumps({"format_version": saving.FORMAT_VERSION, "sites": saved}))
        for site in sorted(vectors):
            writer.add_tensor(f"direction.{site}", vectors[site].numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        saving.write_guarded(target, (Path(folder) / "draft").read_bytes(), overwrite)
    return target


def from_gguf(path: Path, model: Any) -> Direction | list[Direction]:
    """The direction in a control vector or, if it has several blocks, a list of them."""
    import gguf

    if path.stat().st_size > _LARGEST:
        raise ValueError(
            f"{path} is too large for a control vector: it may be a model. Pass the vector's file."
        )
    try:
        reader = gguf.GGUFReader(path)
        tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
        ours = json.loads(reader.fields[_OURS].contents()) if _OURS in reader.fields else {}
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise ValueError(
            f"{path} is not a whole GGUF file ({error}). Download or export it again."
        ) from error
    directions = []
    known = ours.get("sites", {}) if ours.get("format_version") == saving.FORMAT_VERSION else {}
    for name, vector in tensors.items():
        match = _TENSOR.fullmatch(name)
        if not match or int(match[1]) < 1 or vector.ndim != 1 or vector.dtype != np.float32:
            raise ValueError(
                f"{path} is not a control vector: wanted 1-D float32 tensors direction.1, direction.2 and so "
                f"on, but {name!r} is {vector.dtype} of shape {vector.shape}."
            )
        if not vector.any():  # It adds nothing.
            continue
        if match[1] in known:
            saved = saving.Saved("direction", known[match[1]], {"vector": torch.from_numpy(vector)})
            directions.append(Direction.from_saved(saved, model))
        else:
            site = parse_site(int(match[1]), None if model is None else host_of(model).n_layers)
            directions.append(Direction(vector, site, model=model, name=path.stem))
    if len({len(direction.vector) for direction in directions}) != 1:
        raise ValueError(
            f"{path} must hold non-zero vectors of one width, but holds {listing(tensors) or 'none'}."
        )
    return directions[0] if len(directions) == 1 else sorted(directions, key=lambda direction: direction.site)
