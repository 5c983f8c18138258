"""The few-shot study on 32,768 codes, beside a loop of LogisticRegressionCV on the same draws."""

import warnings

import pandas as pd
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score

import tokmix_lens as tml
from benchmarks.common.real_data import read
from benchmarks.common.timing import race
from tokmix_lens.evals.task_metrics import SHOTS, drawn_rows


def scikit_learn(dictionary, tasks):
    found = []
    for task in tasks:
        train, test = dictionary.encode(task.train).numpy(), dictionary.encode(task.test).numpy()
        for n in SHOTS:
            for rows in drawn_rows(task.train_labels, n, 3, 0).numpy():
                probe = LogisticRegressionCV(cv=min(5, n // 2), scoring="accuracy").fit(
                    train[rows], task.train_labels[rows]
                )
                found.append((n, roc_auc_score(task.test_labels, probe.decision_function(test))))
    return pd.DataFrame(found).groupby(0)[1].mean().to_numpy()


warnings.simplefilter("ignore")
model, language = tml.load_model("EleutherAI/pythia-70m"), read("language")
given = {name: read(name) for name in ("sentiment_short", "truthfulness")}
given["french"] = language.assign(label=language["label"] == "French")
tasks = tml.evals.capture_tasks(model, given, site="final")
rows = tml.capture(model, given["sentiment_short"]["text"][:300], "final", pool="tokens")
dictionary = tml.controls(rows, 32768)["untrained"]
rivals = {
    "ours": lambda: tml.evals.few_shot(dictionary, tasks).value.to_numpy(),
    "peer": lambda: scikit_learn(dictionary, tasks),
}
seconds, results = race(rivals, rounds=1)
print(f"{seconds['ours']:.2f} s against {seconds['peer']:.1f} s, {seconds['peer'] / seconds['ours']:.0f}x")
print(pd.DataFrame(results, index=SHOTS).assign(difference=results["ours"] - results["peer"]).round(4))
