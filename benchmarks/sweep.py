"""What a sweep costs: beside its largest K alone, and beside the capture."""

from functools import partial

import tokmix_lens as tml
from real_data import read
from timing import race

if __name__ == "__main__":
    model, data = tml.load_model("gpt2", host="transformers", device="cpu"), read("sentiment_short")[:4000]
    captured, found = race(
        {"capture": lambda: tml.capture(model, data["text"], range(12), progress=False)}, 1
    )
    sweep = partial(tml.sweep, model, data["text"], data["label"], acts=found["capture"], progress=False)
    bare = partial(sweep, baselines=False, controls=False)
    seconds, _ = race(
        {"the mixtures": partial(bare, 10), "with every baseline and control": partial(sweep, 10)}, 1
    )
    for name, time in seconds.items():
        print(
            f"12 blocks at k=10, {name}: {time:.1f} s, {time / captured['capture']:.1%} of the capture's "
            f"{captured['capture']:.0f} s"
        )
    for ks in ([10, 100], [5, 10, 20, 50, 100], [10, 100, 700]):
        seconds, _ = race(
            {"all": partial(bare, ks, sites=[3, 7]), "largest": partial(bare, ks[-1], sites=[3, 7])}, 3
        )
        print(
            f"K in {ks}: {seconds['all']:.2f} s, {seconds['all'] / seconds['largest']:.2f} times the largest "
            "alone"
        )
