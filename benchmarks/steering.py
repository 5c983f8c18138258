"""How far the default sentiment direction moves sampled text, beside random directions of the same length."""

import torch

import tokmix_lens as tml
from judge import MODELS, PROMPTS, share_positive


def positive(model, hooks):
    prompts = PROMPTS * 4
    endings = tml.generate(model, prompts, max_new_tokens=16, hooks=hooks, temperature=0.7, top_k=40)
    return share_positive(prompt + ending for prompt, ending in zip(prompts, endings, strict=True))


def divergence(model, hooks):
    clean, steered = (tml.logits(model, PROMPTS, hooks=h).log_softmax(dim=1) for h in ([], hooks))
    return (clean.exp() * (clean - steered)).sum(dim=1).mean()


if __name__ == "__main__":
    data, generator = tml.sentiment_examples(), torch.Generator().manual_seed(0)
    for name in MODELS:
        model = tml.load_model(name, host="transformers")
        probe = tml.find_mixture(model, data.text, data.label, groups=data.group)
        joy = probe.direction("positive")
        down, up = (positive(model, [joy.steer(alpha)]) for alpha in (-4, 4))
        noise = [
            tml.Direction(torch.randn(len(joy.vector), generator=generator), origin=joy.origin)
            for _ in range(4)
        ]
        controls = [positive(model, [direction.steer(4)]) for direction in noise]
        last = tml.find_mixture(model, data.text, data.label, groups=data.group, sites=[-1]).direction(
            "positive"
        )
        print(
            f"{name}, site {joy.site}: {down:.0%}, {positive(model, []):.0%}, {up:.0%} at alpha -4, 0, 4; "
            f"random {min(controls):.0%} to {max(controls):.0%}; "
            f"KL at 4: {divergence(model, [joy.steer(4)]):.2f}, "
            f"at the last block {divergence(model, [last.steer(4)]):.2f}",
            flush=True,
        )
