"""Accuracy and speed of the default solver on GPT-2 block 7, beside a dense probe and the paper's recipe."""

import torch

import tokmix_lens as tml
from paper_recipe import fit_dense_recipe
from real_data import dense_accuracy, fit_and_test_rows
from timing import race

EPOCH_STEPS = (196, 195, 195)  # The paper's 586 steps on IMDB.


def recipe(x, y, head, k):
    generator = torch.Generator().manual_seed(0)
    order = torch.cat([torch.randperm(len(x), generator=generator) for _ in range(128 * 586 // len(x) + 1)])
    epochs = order[: 128 * 586].view(586, 128).split(EPOCH_STEPS)
    return fit_dense_recipe(x, y, head, k, epochs, generator)


def compare(model, name):
    head, raw_head = tml.unembedding(model), tml.unembedding(model, basis="raw").atoms
    (acts, y), (test_acts, test_y) = fit, test = fit_and_test_rows(model, name, 7)
    dense = dense_accuracy(fit, test)
    print(f"\n{name}: dense probe {dense:.1%}")
    for k in (10, 100):
        rivals = {
            "ours": lambda k=k: tml.TokenMixtureProbe(head, k).fit(acts, y),
            "recipe": lambda k=k: recipe(acts.tensor, y, raw_head, k),
        }
        seconds, results = race(rivals, rounds=3)
        ours, (alpha, bias) = results["ours"].score(test_acts, test_y), results["recipe"]
        theirs = ((test_acts.tensor @ (raw_head.T @ alpha) + bias).argmax(dim=1) == test_y).float().mean()
        print(
            f"  k={k}: {ours:.1%} ({ours / dense:.1%} of dense) in {seconds['ours']:.2f} s; "
            f"recipe {theirs:.1%} in {seconds['recipe']:.1f} s; {seconds['recipe'] / seconds['ours']:.0f}x",
            flush=True,
        )


if __name__ == "__main__":
    gpt2 = tml.load_model("gpt2", host="transformers", device="cpu")
    for data_set in ("sentiment_short", "language"):
        compare(gpt2, data_set)
