"""Prompts, and an independent classifier that says how positive their continuations are."""

import functools
import statistics

from transformers import pipeline

MODELS = ("gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct")
_SUBJECTS = (
    *(
        "The film",
        "This book",
        "Our dinner",
        "My weekend",
        "The concert",
        "Her new car",
        "The hotel",
        "That game",
    ),
    *(
        "The lecture",
        "His speech",
        "The flight",
        "This phone",
        "The ending",
        "Their music",
        "The service",
        "My job",
    ),
)
_VERBS = ("was", "is", "seemed", "made me feel", "turned out", "has been", "struck me as", "left us")
PROMPTS = [f"{subject} {verb}" for verb in _VERBS for subject in _SUBJECTS]


@functools.cache
def _classifier():
    return pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")


def share_positive(texts):
    return statistics.mean(positive(texts))


def positive(texts):
    return [verdict["label"] == "POSITIVE" for verdict in _classifier()(list(texts), batch_size=64)]
