"""`tokmix-lens demo`."""

from tokmix_lens.cli.show import load, show_probe, show_steering
from tokmix_lens.data.examples import sentiment_examples
from tokmix_lens.mixture.find import find_mixture

_PROMPTS = ("I thought the film was", "The food at the new restaurant is", "My week so far has been")


def run_demo(name: str) -> None:
    """Fit on the shipped sentences, and print tokens, accuracy and continuations."""
    data = sentiment_examples()
    model = load(name)
    print(f"Sentiment in {name}, from {len(data)} model-labelled sentences")
    probe = find_mixture(model, data["text"], data["label"], k=10, groups=data["group"])
    show_probe(probe)
    show_steering(model, probe.direction("positive"), _PROMPTS)
