"""Views of text: coloured by a score, or continued at several strengths."""

import codecs
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tokmix_lens.capturing.capture import capture
from tokmix_lens.core.views import View, fragment, place, shade
from tokmix_lens.core.vocabulary import readable
from tokmix_lens.dictionaries.dictionary import Dictionary
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.hook_registry import attached_hooks_aside
from tokmix_lens.models.tokenising import Texts, as_list
from tokmix_lens.steering.direction import Direction
from tokmix_lens.steering.strength import Steerable, as_directions, sweep_strengths

_MOST_TEXTS = 1000


@torch.no_grad()
@attached_hooks_aside()
def show_scores(
    model: Any, source: Direction | Dictionary, texts: Texts, code: int | None = None, **options: Any
) -> View:
    """Colour each token by its score along a direction, or by one `code` of a dictionary.

    Blue is above and orange below: a direction's median over these texts, or a code's `"off"` level. The
    options go to `capture`.
    """
    if not isinstance(source, Direction | Dictionary) or isinstance(source, Dictionary) != (code is not None):
        raise ValueError(
            f"Wanted a Direction, or a Dictionary with code=, but got a {type(source).__name__} and "
            f"code={code!r}."
        )
    items, vocabulary = _few(texts), host_of(model).vocabulary
    if isinstance(source, Direction):
        table = source.token_scores(model, items, **options)
        middle = float(table["score"].median())
        reach, title = (
            float((table["score"] - middle).abs().max()),
            f"Along {source.name!r}" if source.name else "Scores",
        )
        note = f"Blue is above these tokens' median score, {middle:.3g}, and orange below."
    else:
        [code] = source.check_codes([code])  # type: ignore[list-item]
        acts = capture(model, items, like=source, pool="tokens", **options)
        table = acts.rows.assign(
            token=vocabulary.table(acts.rows["token_id"])["token"],
            score=source.encode(acts, [code])[:, 0].numpy(),
        )
        middle, title = float(source.level("off")[code]), f"Code {code}"
        reach = float(
            np.nanmax([(table["score"] - middle).abs().max(), float(source.level("on")[code]) - middle])
        )
        note = f"Blue is above the code's off level, {middle:.3g}, and orange below."
    spans = []
    for _, rows in table.groupby("text", sort=False):
        # A character that is split over tokens is shown whole, at the token that completes it.
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = [decoder.decode(vocabulary.bytes_of(i)) for i in rows["token_id"]]
        shown = [
            "\n".join(readable(line.encode()).replace("\\\\", "\\") for line in piece.split("\n"))
            for piece in pieces
        ]
        spans.append(
            [
                {"text": t, "score": s, "colour": shade((s - middle) / (reach or 1))}
                for t, s in zip(shown, rows["score"], strict=True)
            ]
        )
    return View(
        fragment(
            "scores",
            f"{title}: {place(source.origin, source.site)}",
            spans,
            f"{note} Point at a token for its value.",
        ),
        table,
    )


def show_steering(
    model: Any,
    direction: Steerable,
    prompts: str | Sequence[str],
    alphas: Sequence[float] = (-4, 0, 4),
    **options: Any,
) -> View:
    """Continue each prompt at each strength, side by side.

    Every strength samples with the same draws. The options go to `generate`; the defaults here are
    `temperature=0.7` and `top_k=40`. For a dictionary's code, pass `dictionary.direction(code)`.
    """
    starts, first = _few(prompts), as_directions(direction)[0]
    options = ({} if options.get("temperature") == 0 else {"temperature": 0.7, "top_k": 40}) | options
    table = sweep_strengths(model, direction, starts, alphas, **options)
    strengths = table["alpha"].unique().tolist()
    rows = zip(starts, table["continuation"].to_numpy().reshape(len(starts), -1).tolist(), strict=True)
    shaded = [(alpha, shade(0.6 * alpha / (max(map(abs, strengths)) or 1))) for alpha in strengths]
    title = f"Steering{f' toward {first.name!r}' if first.name else ''}: {place(first.origin, first.site)}"
    note = "Sampled, with the same draws at each strength." if options["temperature"] else "Greedy."
    return View(
        fragment(
            "steering", title, shaded, [(f"{p}\n" if options.get("chat") else p, e) for p, e in rows], note
        ),
        table,
    )


def _few(texts: Texts) -> list[Any]:
    if len(items := as_list(texts)) > _MOST_TEXTS:
        raise ValueError(
            f"A view shows up to {_MOST_TEXTS:,} texts, but there are {len(items):,}. Pass a slice of them."
        )
    return items
