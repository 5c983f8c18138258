"""A LayerNorm ConCA on Pythia-70m's final state, and the share of top tokens that its splice keeps.

Arguments: a folder for the store, which is reused, and optionally the model's folder.
"""

import sys
import time
from itertools import islice

import torch

import tokmix_lens as tml
from benchmarks.common.real_data import corpus, documents


@torch.no_grad()
def top_token_kept(model, texts, conca):
    """The share of positions, the first left out, whose likeliest next token survives the splice."""
    kept = []
    for text in texts:
        ids = tml.tokenize(model, text[:500]).ids.to(model.device)
        clean = model(ids).logits.argmax(dim=2)
        with tml.hooked(model, conca.splice()):
            kept += (model(ids).logits.argmax(dim=2) == clean)[0, 1:].tolist()
    return sum(kept) / len(kept), len(kept)


def unseen_texts(store, n):
    start = store.origin.data["n_texts"]
    return list(islice(documents(), start, start + n))


if __name__ == "__main__":
    folder, name, *_ = *sys.argv[1:], "EleutherAI/pythia-70m"
    model = tml.load_model(name, host="transformers")
    store = tml.capture(
        model,
        corpus(),
        "final",
        pool="tokens",
        to=folder,
        max_tokens=1_200_000,
        max_length=256,
        progress=False,
    )
    start = time.perf_counter()
    conca = tml.train_conca(store, tml.ConCAConfig(objective="surrogate", norm="layer"), progress=False)
    print(f"Trained in {time.perf_counter() - start:.0f} s; fvu {conca.history.fvu.iloc[-1]:.2g}")
    untrained = tml.controls(store, conca.config.width)["untrained"]
    for label, dictionary in (("trained", conca), ("untrained", untrained)):
        share, n = top_token_kept(model, unseen_texts(store, 100), dictionary)
        print(f"{label} keeps {share:.2%} of {n} top tokens", flush=True)
