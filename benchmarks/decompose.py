"""`decompose` beside TransformerLens's `get_sparse_decomposition`, on GPT-2's head."""

import torch
from transformer_lens.tools.analysis.jacobian_lens_decomposition import get_sparse_decomposition

import tokmix_lens as tml
from real_data import read
from timing import race

PEER_VECTORS = 8  # The peer takes one vector at a time, so its time for 256 is 32 times that for these.


def peer(vectors, atoms, k):
    rebuilt = torch.stack([get_sparse_decomposition(vector, atoms, k).reconstruction for vector in vectors])
    return 1 - (vectors - rebuilt).square().sum(dim=1) / vectors.square().sum(dim=1)


if __name__ == "__main__":
    model = tml.load_model("gpt2", host="transformers", device="cpu")
    head, rows = tml.unembedding(model), tml.capture(model, read("sentiment_short")["text"][:128], 7).tensor
    # Differences of activations, as steering vectors are, and the vectors that MLP neurons write.
    written = model.transformer.h[7].mlp.c_proj.weight.detach()[:128]
    vectors = torch.stack([rows - rows.roll(1, 0), written], dim=1).flatten(end_dim=1)
    vectors = vectors - vectors.mean(dim=1, keepdim=True)
    for k in (25, 100):
        one, _ = race(
            {
                "ours": lambda k=k: tml.decompose(vectors[0], head, k),
                "peer": lambda k=k: peer(vectors[:1], head.atoms, k),
            },
            3,
        )
        many, found = race(
            {
                "ours": lambda k=k: tml.decompose(vectors, head, k).explained,
                "peer": lambda k=k: peer(vectors[:PEER_VECTORS], head.atoms, k),
            },
            1,
        )
        ours, theirs, scaled = (
            found["ours"][:PEER_VECTORS],
            found["peer"],
            many["peer"] * len(vectors) / PEER_VECTORS,
        )
        print(
            f"k={k}: explains {ours.mean():.1%} against {theirs.mean():.1%}, least lead "
            f"{(ours - theirs).min():+.2%}; one vector {one['ours']:.2f} s against {one['peer']:.2f} s, "
            f"{one['peer'] / one['ours']:.1f}x; 256 in {many['ours']:.1f} s against {scaled:.0f} s, "
            f"{scaled / many['ours']:.0f}x",
            flush=True,
        )
