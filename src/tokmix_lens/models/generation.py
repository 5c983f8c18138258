"""From prompts to token ids, logits and generated text, alike on every host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tokmix_lens.core.checks import check_count, check_flags
from tokmix_lens.core.messages import argument
from tokmix_lens.core.reading import Reading
from tokmix_lens.hooks.hook import Hook
from tokmix_lens.hooks.token_grid import Prompt
from tokmix_lens.models.attach import hooked_for_call, host_of
from tokmix_lens.models.batches import Tokens, batches, last_logits, pad
from tokmix_lens.models.hosts.base import Host
from tokmix_lens.models.tokenising import (
    Texts,
    checked_items,
    encode,
    encode_items,
    fitted_to,
    warn_truncated,
)


def tokenize(
    model: Any,
    texts: Texts,
    *,
    chat: bool = False,
    bos: bool = True,
    max_length: int | None = None,
    continue_reply: bool = False,
) -> Tokens:
    """The `(ids, mask)` that `capture`, `logits` and `generate` use, padded on the left.

    A `positions=` mask for those functions has this layout. A long text keeps its end. A chat that
    ends with the assistant is closed, as `capture` reads it; `continue_reply=True` leaves that turn open, as
    `logits` and `generate` do. The other options are those of `capture`.
    """
    host = host_of(model)
    reading = Reading(chat=chat, bos=bos, max_length=max_length)
    rows = encode(host, texts, reading, continue_reply=continue_reply).rows
    return pad(rows, "left", host.pad_id or 0)


def logits(
    model: Any,
    texts: Texts,
    *,
    hooks: Sequence[Hook] = (),
    chat: bool = False,
    bos: bool = True,
    max_length: int | None = None,
    batch_tokens: int | None = None,
    grad: bool = False,
) -> Float[Tensor, "n vocab"]:
    """Next-token logits at each text's last token, in float32.

    As in `generate`, a long text keeps its end, and a chat that ends with the assistant is continued.
    Weight processing shifts each row by a constant, so compare models by `log_softmax`. With `grad=True`
    the result keeps its autograd graph. The other options are those of `capture`.
    """
    check_flags(grad=grad)
    host = host_of(model)
    rows = encode(host, texts, Reading(chat=chat, bos=bos, max_length=max_length)).rows
    result = None
    with hooked_for_call(model, hooks), torch.set_grad_enabled(grad), host.evaluating():
        # A pad on the left attends to nothing, which gives NaN gradients on some hosts.
        for tokens, prompt in batches(host, rows, "right", batch_tokens):
            part = last_logits(host, tokens, prompt)
            result = part.new_empty(len(rows), part.shape[1]) if result is None else result
            result[prompt.rows] = part
    assert result is not None
    return result


def generate(
    model: Any,
    texts: Texts,
    *,
    max_new_tokens: int = 20,
    hooks: Sequence[Hook] = (),
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    copies: int = 1,
    use_cache: bool = True,
    chat: bool = False,
    bos: bool = True,
    max_length: int | None = None,
    batch_tokens: int | None = None,
) -> list[str]:
    """Continue each text until EOS or `max_new_tokens`, and return the continuations without the prompts.

    `chat`, `bos`, `max_length` and `batch_tokens` are as in `capture`.

    Args:
        model: A model from any host.
        texts: As in `capture`. If a chat ends with the assistant, that reply is continued. A long text keeps
            as much of its end as leaves room for the new tokens.
        max_new_tokens: The most tokens to add.
        hooks: Hooks for this call only.
        temperature: 0 is greedy; above 0 samples.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the likeliest tokens that make up this share of the probability.
        seed: Fixes the draws of each row and step, whatever the batching and the hooks.
        copies: Run the whole list this many times, with the same draws, for hooks that differ by row.
        use_cache: Use the KV cache. The result is the same without it.
    """
    steps = check_count("max_new_tokens", max_new_tokens)
    check_flags(use_cache=use_cache)
    sampler = _Sampler(temperature, top_k, top_p)
    host = host_of(model)
    if host.tokenizer is None:
        raise ValueError(
            f"{host.name} has no tokenizer to write text with. Use attach(model, tokenizer=...)."
        )
    reading = Reading(chat=chat, bos=bos, max_length=max_length)
    rows = _prompts(host, checked_items(host, texts), fitted_to(host, reading), steps)
    draws = torch.rand(len(rows), steps, generator=torch.Generator().manual_seed(seed))
    rows, draws = rows * check_count("copies", copies), draws.repeat(copies, 1)
    results = [""] * len(rows)
    with hooked_for_call(model, hooks), torch.no_grad(), host.evaluating():
        for tokens, prompt in batches(host, rows, "left", batch_tokens, extra=steps):
            new = _continue(host, tokens, prompt, sampler, draws[prompt.rows], use_cache=use_cache)
            for row, ids in zip(prompt.rows.tolist(), new, strict=True):
                results[row] = _decode(host.tokenizer, rows[row], ids)
    return results


def _prompts(host: Host, items: list[Any], reading: Reading, steps: int) -> list[list[int]]:
    """Token ids that leave room for `steps` new ones, of which the last is never fed to the model."""
    room = host.n_ctx - steps + 1 if host.n_ctx else None
    # Prompts give up at most half of the context. Past that, it is max_new_tokens that should change.
    if reading.max_length and room and room >= steps - 1:
        reading = replace(reading, max_length=min(reading.max_length, room))
    rows, n_cut, _ = encode_items(host, items, range(len(items)), reading, continue_reply=True)
    if room is not None and (longest := max(map(len, rows))) > room:
        raise ValueError(
            f"A prompt of {longest} tokens and {steps} new ones don't fit in the model's context of "
            f"{host.n_ctx}. Lower max_new_tokens, or cut the prompts with {argument('max_length')}."
        )
    warn_truncated(n_cut, len(items), reading)
    return rows


@dataclass(frozen=True)
class _Sampler:
    temperature: float
    top_k: int | None
    top_p: float

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and 0 < self.top_p <= 1):
            raise ValueError(
                f"Wanted temperature >= 0 and 0 < top_p <= 1, but got {self.temperature} and {self.top_p}."
            )
        if self.top_k is not None:
            check_count("top_k", self.top_k)
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            raise ValueError(
                "top_k and top_p act only on sampling, but temperature is 0. Pass temperature=1."
            )

    def __call__(
        self, scores: Float[Tensor, "batch vocab"], draws: Float[Tensor, "batch"]
    ) -> Int[Tensor, "batch"]:
        if scores.sum(dim=1).isnan().any():
            raise ValueError(
                "The logits hold NaN. Lower alpha or, if the model is in float16, use a wider dtype."
            )
        if self.temperature == 0:
            return scores.argmax(dim=1)
        ids = None
        if self.top_k is not None or self.top_p < 1:
            scores, ids = scores.topk(min(self.top_k or scores.shape[1], scores.shape[1]), dim=1)
        chances = (scores / self.temperature).softmax(dim=1)
        if self.top_p < 1:
            chances = chances * (chances.cumsum(dim=1) - chances < self.top_p)
        total = chances.cumsum(dim=1)
        picked = torch.searchsorted(total, draws.to(total)[:, None] * total[:, -1:])
        return (picked if ids is None else ids.gather(1, picked))[:, 0]


def _continue(
    host: Host,
    tokens: Tokens,
    prompt: Prompt,
    sampler: _Sampler,
    draws: Float[Tensor, "batch steps"],
    *,
    use_cache: bool,
) -> list[list[int]]:
    ids, mask = tokens
    cache = host.new_cache(len(ids)) if use_cache else None
    stop_ids, fed = host.stop_ids, ids
    for step_draws in draws.T:
        chosen = sampler(last_logits(host, Tokens(fed, mask), prompt, cache), step_draws).cpu()[:, None]
        for row, token in enumerate(chosen[:, 0].tolist()):
            if token in stop_ids:
                prompt.ended.setdefault(row, ids.shape[1])
        ids, mask = torch.cat([ids, chosen], dim=1), torch.cat([mask, torch.ones_like(chosen)], dim=1)
        fed = ids if cache is None else chosen
        if len(prompt.ended) == len(ids):
            break
    return [row[prompt.width : prompt.ended.get(i)].tolist() for i, row in enumerate(ids)]


def _decode(tokenizer: Any, prompt: list[int], new: list[int]) -> str:
    # Decoded alone, a SentencePiece continuation would lose its leading space.
    before, after = tokenizer.batch_decode([prompt, prompt + new], clean_up_tokenization_spaces=False)
    return after.removeprefix(before) if after.startswith(before) else tokenizer.decode(new)
