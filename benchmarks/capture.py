"""Last-token capture at GPT-2 block 7, beside TransformerLens's filtered, early-stopped run_with_cache."""

import torch
import transformer_lens

import tokmix_lens as tml
from real_data import read
from timing import race

SITE = "blocks.7.hook_resid_post"


@torch.no_grad()
def run_with_cache(model, texts):
    rows = []
    for start in range(0, len(texts), 32):
        ids = model.to_tokens(texts[start : start + 32])
        _, cache = model.run_with_cache(ids, names_filter=SITE, stop_at_layer=8)
        last = (ids != model.tokenizer.pad_token_id).sum(dim=1)  # BOS is the pad token too.
        rows.append(cache[SITE][torch.arange(len(ids)), last])
    return torch.cat(rows)


def compare(model, name, n):
    texts = read(name)["text"][:n].tolist()
    rivals = {
        "ours": lambda: tml.capture(model, texts, 7, progress=False).tensor,
        "peer": lambda: run_with_cache(model, texts),
    }
    seconds, results = race(rivals, rounds=3)
    torch.testing.assert_close(results["ours"], results["peer"], atol=5e-3, rtol=1e-3)
    print(
        f"{type(model).__name__}, {n} rows of {name}: {seconds['ours']:.2f} s against "
        f"{seconds['peer']:.2f} s, {seconds['peer'] / seconds['ours']:.2f}x",
        flush=True,
    )


if __name__ == "__main__":
    hooked = vars(transformer_lens).get("HookedTransformer")  # Version 3 only.
    gpt2 = hooked.from_pretrained("gpt2") if hooked else tml.load_model("gpt2")
    for data_set, size in (
        ("sentiment_short", 512),
        ("sentiment_short", 32),
        ("language", 128),
        ("sentiment_imdb", 64),
    ):
        compare(gpt2, data_set, size)
