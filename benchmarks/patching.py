"""Full-stream patching on an indirect-object task, beside `transformer_lens.patching`."""

import torch
from transformer_lens import patching

import tokmix_lens as tml
from timing import race

TEMPLATE = "When{} and{} went to the shop,{} gave the bag to"
NAMES = [(" Mary", " John"), (" Tom", " James"), (" Dan", " Sid"), (" Amy", " Martin")]
CLEAN = [TEMPLATE.format(a, b, b) for a, b in NAMES]
CORRUPTED = [TEMPLATE.format(a, b, a) for a, b in NAMES]


@torch.no_grad()
def peer(model, n):
    answers = torch.tensor([[model.to_single_token(name) for name in pair] for pair in NAMES[:n]])
    clean, corrupted = (tml.tokenize(model, texts[:n]).ids for texts in (CLEAN, CORRUPTED))
    _, cache = model.run_with_cache(clean)
    return patching.get_act_patch_resid_pre(
        model, corrupted, cache, lambda logits: -logits[:, -1].gather(1, answers).diff().mean()
    )


def ours(model, n):
    table = tml.activation_patching(
        model, CLEAN[:n], CORRUPTED[:n], NAMES[:n], sites=["embed", *range(11)], progress=False
    )
    return torch.tensor(table["patched"].to_numpy()).view(12, -1)


if __name__ == "__main__":
    gpt2 = tml.load_model("gpt2", device="cpu").eval()
    for pairs in (1, 4):
        seconds, found = race(
            {"ours": lambda n=pairs: ours(gpt2, n), "peer": lambda n=pairs: peer(gpt2, n)}, 1
        )
        print(
            f"{pairs} pairs: {seconds['ours']:.1f} s against {seconds['peer']:.1f} s, "
            f"{seconds['peer'] / seconds['ours']:.1f}x; largest difference "
            f"{(found['ours'] - found['peer']).abs().max():.1e}",
            flush=True,
        )
