"""What a hook adds to each host's own generate, on GPT-2. The unhooked rerun shows the noise."""

import functools

import torch

import tokmix_lens as tml
from benchmarks.common.timing import race


def generate(model, ids, hooks):
    with tml.hooked(model, hooks):
        if hasattr(model, "cfg"):
            return model.generate(ids, 10, do_sample=False, stop_at_eos=False, verbose=False)
        return model.generate(ids, max_new_tokens=10, do_sample=False, eos_token_id=None, pad_token_id=0)


if __name__ == "__main__":
    for host in ("transformer_lens", "nnsight", "transformers"):
        model = tml.load_model("gpt2", host=host)
        direction = tml.Direction(
            torch.randn(768, generator=torch.Generator().manual_seed(0)), 7, model=model
        )
        cases = {
            "none": [],
            "steer": [direction.steer(alpha=4)],
            "steer generated": [direction.steer(alpha=4, positions="generated")],
            "none again": [],
        }
        ids = tml.tokenize(model, "I thought that the film was").ids
        seconds, _ = race(
            {name: functools.partial(generate, model, ids, hooks) for name, hooks in cases.items()}, 41
        )
        base = seconds.pop("none")
        print(
            f"{host}: {base:.3f} s;",
            "; ".join(f"{name} {s / base - 1:+.1%}" for name, s in seconds.items()),
            flush=True,
        )
