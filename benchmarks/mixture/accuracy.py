"""Accuracy of the default solver on GPT-2 block 7, beside a dense probe and the paper's recipe."""

import tokmix_lens as tml
from benchmarks.common.real_data import dense_accuracy, fit_and_test_rows
from benchmarks.mixture.paper_recipe import fit_for_586_steps

if __name__ == "__main__":
    model = tml.load_model("gpt2", host="transformers", device="cpu")
    head, raw_head = tml.unembedding(model), tml.unembedding(model, basis="raw").atoms
    for name in ("sentiment_short", "language"):
        (acts, y), (test_acts, test_y) = fit, test = fit_and_test_rows(model, name, 7)
        dense = dense_accuracy(fit, test)
        for k in (10, 100):
            ours, free = (
                tml.TokenMixtureProbe(head, k, readable=r).fit(acts, y).score(*test) for r in (True, False)
            )
            alpha, bias = fit_for_586_steps(acts.tensor, y, raw_head, k)
            theirs = ((test_acts.tensor @ (raw_head.T @ alpha) + bias).argmax(dim=1) == test_y).float().mean()
            print(
                f"{name}, k={k}: dense {dense:.1%}, ours {ours:.1%} ({ours / dense:.1%}), accuracy only "
                f"{free:.1%}, recipe {theirs:.1%}",
                flush=True,
            )
