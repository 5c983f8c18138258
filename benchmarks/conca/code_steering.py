"""Whether the code that best detects a language also makes Pythia-70m write it, for ConCA and a TopK SAE.

A third of the sentences in each language go into the training corpus, a third choose each code by its AUC,
and the last third give the prompts and fit the judge, a classifier of character n-grams.
"""

import argparse
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.stats import binomtest, rankdata
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

import tokmix_lens as tml
from benchmarks.common.real_data import documents, read

SIZE = {"width": 2048, "steps": 1200, "batch_size": 1024}
LANGUAGES, KLS, N_PROMPTS = ("French", "German", "Spanish", "Chinese"), (0.5, 1.0), 64
SAMPLING = {"max_new_tokens": 16, "temperature": 0.7, "top_k": 40}


def thirds():
    data = read("language")
    return [part.reset_index(drop=True) for _, part in data.groupby(data["group"].factorize()[0] % 3)]


def dictionaries(model, folder, site, sentences):
    reading = {"pool": "tokens", "max_tokens": 400_000, "max_length": 128, "progress": False}
    trainers = {
        "conca": lambda rows: tml.train_conca(rows, tml.ConCAConfig(**SIZE), progress=False),
        "sae": lambda rows: tml.train_sae(rows, **SIZE, eval_every=600, progress=False),
    }
    for name, train in trainers.items():
        if not (folder / f"{name}{site}").exists():
            texts = chain(sentences, documents())
            store = tml.capture(model, texts, site, to=folder / f"rows{site}", **reading)
            train(store).save(folder / f"{name}{site}")
    return {name: tml.load(folder / f"{name}{site}", model=model) for name in trainers}


def best_code(dictionary, acts, labels, language):
    """The code whose mean over a sentence is highest for this language, by AUC; and its values on it."""
    z, text = dictionary.encode(acts), torch.tensor(acts.rows["text"].to_numpy())
    means = torch.zeros(len(labels), z.shape[1]).index_add(0, text, z) / text.bincount()[:, None]
    wanted = (labels == language).to_numpy()
    auc = (rankdata(means, axis=0)[wanted].mean(axis=0) - (wanted.sum() + 1) / 2) / (~wanted).sum()
    code = int(auc.argmax())
    return code, auc[code], z[torch.tensor(wanted)[text], code]


def openings(sentences):
    return [text[:6] if text.count(" ") < 4 else " ".join(text.split()[:4]) for text in sentences[:N_PROMPTS]]


def written(model, judge, prompts, language, hooks):
    """Which continuations are in the language, the share of their trigrams that are distinct, and one."""
    endings = tml.generate(model, prompts, hooks=hooks, **SAMPLING)
    variety = [len({t[i : i + 3] for i in range(len(t) - 2)}) / max(1, len(t) - 2) for t in endings]
    return judge.predict(endings) == language, np.mean(variety), endings[0]


def settings(model, dictionary, code, values):
    """Hooks that should bring the language about, by name."""
    direction = dictionary.direction(code)
    for budget in KLS:
        yield f"steer, KL {budget}", direction.steer(tml.calibrate(model, direction, budget))
    if not dictionary.sparse:
        decoded = tml.Direction(dictionary.decoder[code], origin=dictionary.origin)
        yield "its decoder row, KL 1.0", decoded.steer(tml.calibrate(model, decoded, 1.0))
    yield "clamp to 'on'", dictionary.clamp(code)
    yield "clamp to the language's 90th percentile", dictionary.clamp(code, values.quantile(0.9).item())


def run(model, named, site, languages=LANGUAGES):
    _, choosing, rest = thirds()
    choosing = choosing.groupby("label").head(150).reset_index(drop=True)
    grams = CountVectorizer(analyzer="char_wb", ngram_range=(1, 3))
    judge = make_pipeline(grams, MultinomialNB()).fit(rest["text"], rest["label"])
    acts = tml.capture(model, choosing["text"], site, pool="tokens", progress=False)
    english, records = openings(rest["text"][rest["label"] == "English"].tolist()), []
    for language in languages:
        own = openings(rest["text"][rest["label"] == language].tolist())
        noise = tml.Direction(torch.randn(512, generator=torch.Generator().manual_seed(0)), site, model=model)
        jobs = [
            ("none", "English prompts", english, []),
            ("none", "a random direction, KL 1.0", english, [noise.steer(tml.calibrate(model, noise, 1.0))]),
            ("none", "the language's prompts", own, []),
        ]
        for name, dictionary in named.items():
            code, auc, values = best_code(dictionary, acts, choosing["label"], language)
            print(f"{language}: {name} code {code}, AUC {auc:.3f}", flush=True)
            jobs += [
                (name, label, english, [hook]) for label, hook in settings(model, dictionary, code, values)
            ]
            jobs.append((name, "ablate, on the language's prompts", own, [dictionary.ablate(code)]))
            jobs.append(
                (name, "ablate another code", own, [dictionary.ablate((code + 1) % dictionary.n_codes)])
            )
        for name, label, prompts, hooks in jobs:
            records.append((name, label, language, *written(model, judge, prompts, language, hooks)))
    return pd.DataFrame(records, columns=["dictionary", "setting", "language", "hits", "variety", "example"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the rows and the dictionaries")
    parser.add_argument("--block", type=int, default=3)
    parser.add_argument("--english", action="store_true", help="train without the sentences")
    asked = parser.parse_args()
    model = tml.load_model("EleutherAI/pythia-70m", host="transformers")
    sentences = [] if asked.english else thirds()[0]["text"].tolist()
    table = run(model, dictionaries(model, asked.folder, asked.block, sentences), asked.block)
    for (name, label), rows in table.groupby(["dictionary", "setting"], sort=False):
        pooled = np.concatenate(rows["hits"].tolist())
        low, high = binomtest(pooled.sum(), len(pooled)).proportion_ci(method="wilson")
        each = " ".join(f"{hits.mean():4.0%}" for hits in rows["hits"])
        print(
            f"{name:5} {label:40} {pooled.mean():4.0%} ({low:.0%} to {high:.0%}) | {each} | variety "
            f"{rows['variety'].mean():.2f} | {rows['example'].iloc[0]!r:.70}"
        )
