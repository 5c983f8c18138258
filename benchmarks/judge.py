"""Prompts, and an independent classifier that says how positive their continuations are."""

import functools

from transformers import pipeline

MODELS = ("gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct")
_SUBJECTS = (
    "The film",
    "This book",
    "Our dinner",
    "My weekend",
    "The concert",
    "Her new car",
    "The hotel",
    "That game",
)
PROMPTS = [f"{subject} {verb}" for subject in _SUBJECTS for verb in ("was", "is", "seemed", "made me feel")]


@functools.cache
def _classifier():
    return pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")


def share_positive(texts):
    verdicts = _classifier()(list(texts), batch_size=32)
    return sum(verdict["label"] == "POSITIVE" for verdict in verdicts) / len(verdicts)
