"""The classifiers that a mixture is reported beside, and the one name of each in every table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from tokmix_lens.activations.outsized_rows import fit_to_learn_from
from tokmix_lens.mixture.paper_recipe import BATCH, RATE, WEIGHT_DECAY
from tokmix_lens.stats.logistic import Logistic

MIXTURE = "token mixture"
RECIPE = "paper's recipe"
SOLVERS = {"forward": MIXTURE, "paper": RECIPE}
"""A mixture is named for its solver."""
DIFFERENCE_IN_MEANS = "difference in means"
NEAREST_BY_COSINE = "nearest by cosine"
DENSE_PROBE = "dense probe"
RANDOM_TOKENS = "random tokens"
MLP = "MLP"
NON_NEGATIVE_L1 = "non-negative L1"
SHUFFLED_LABELS = "shuffled labels"
GAUSSIAN_HEAD = "Gaussian head"
ROTATED_HEAD = "rotated head"
TEXT_LENGTH = "text length"
MAJORITY_CLASS = "majority class"
BASELINES = (DIFFERENCE_IN_MEANS, NEAREST_BY_COSINE, DENSE_PROBE, RANDOM_TOKENS, MLP, NON_NEGATIVE_L1)
CONTROLS = (SHUFFLED_LABELS, GAUSSIAN_HEAD, ROTATED_HEAD, TEXT_LENGTH, MAJORITY_CLASS)
METHODS = (MIXTURE, RECIPE, *BASELINES, *CONTROLS)

Scorer = Callable[[Float[Tensor, "m d_model"]], Float[Tensor, "m classes"]]
_INVERSE_PENALTIES = (1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 1.0, 10.0)
_CURVATURE = 0.2
_HIDDEN = 256


class Labelled(NamedTuple):
    """Rows and their class numbers."""

    x: Float[Tensor, "n d_model"]
    y: Int[Tensor, "n"]

    def ordinary(self) -> "Labelled":
        """Without the outsized rows."""
        kept = fit_to_learn_from(self.x, self.y)
        return self if kept.all() else Labelled(self.x[kept], self.y[kept])


@dataclass(frozen=True)
class Linear:
    """Scores `(x - centre) @ vectors.T + bias`."""

    vectors: Float[Tensor, "classes d_model"]
    bias: Float[Tensor, "classes"]
    centre: Float[Tensor, "d_model"]

    def __call__(self, x: Float[Tensor, "m d_model"]) -> Float[Tensor, "m classes"]:
        return (x - self.centre.to(x)) @ self.vectors.T.to(x) + self.bias.to(x)

    def predict(self, x: Float[Tensor, "m d_model"]) -> np.ndarray:
        return self(x).argmax(dim=1).cpu().numpy()


def difference_in_means(fit: Labelled) -> Linear:
    """The nearest class mean wins: for two classes, a cut halfway along their difference."""
    centre = fit.x.mean(dim=0)
    means = _class_means(fit) - centre
    return Linear(means, -means.square().sum(dim=1) / 2, centre)


def nearest_by_cosine(fit: Labelled) -> Linear:
    """What the paper calls difference in means: the class mean at the smallest angle wins."""
    means = normalize(_class_means(fit), dim=1)
    return Linear(means, torch.zeros(len(means)), torch.zeros(means.shape[1]))


def dense_probe(train: Labelled, validation: Labelled, refit: bool = True) -> Linear:
    """Logistic regression on every dimension.

    Its penalty, and whether dimensions are scaled together or each alone, are chosen on the validation rows.
    With `refit` it is then fitted on both sets. Outsized rows are left out, as they are of a mixture's fit.
    """
    train, validation = train.ordinary(), validation.ordinary()
    centre, spread = train.x.mean(dim=0), train.x.std(dim=0)
    shared = spread.square().mean().sqrt().clamp(min=1e-30)
    tried = []
    for scale in (shared, spread.clamp(min=1e-3 * shared)):
        problem, before = Logistic((train.x - centre) / scale, train.y), torch.inf
        for c in _INVERSE_PENALTIES:
            weights, bias = problem.fit(1 / (c * len(train.y)), _CURVATURE, 3e-4)
            probe = Linear(weights.T / scale.cpu(), bias, centre)
            scores = probe(validation.x)
            tried.append((int((scores.argmax(dim=1) == validation.y).sum()), -c, scale, probe))
            if (loss := cross_entropy(scores, validation.y).item()) > 1.02 * before:
                break  # Weaker penalties only overfit more, and take longest.
            before = loss
    _, minus_c, scale, probe = max(tried, key=lambda entry: entry[:2])
    if not refit:
        return probe
    x, y = torch.cat([train.x, validation.x]), torch.cat([train.y, validation.y])
    weights, bias = Logistic((x - x.mean(dim=0)) / scale, y).fit(-1 / (minus_c * len(y)), _CURVATURE, 3e-5)
    return Linear(weights.T / scale.cpu(), bias, x.mean(dim=0))


def mlp(fit: Labelled, epochs: int, seed: int) -> Scorer:
    """One hidden layer, with the paper's optimiser, on rows that are centred and scaled by one number."""
    fit = fit.ordinary()
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        centre, scale, y = fit.x.mean(dim=0), fit.x.var(dim=0).mean().sqrt(), fit.y.clone()
        x = (fit.x - centre) / scale
        layers = nn.Linear(x.shape[1], _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, int(y.max()) + 1)
        network = nn.Sequential(*layers).to(x)
        optimiser = torch.optim.AdamW(network.parameters(), lr=RATE, weight_decay=WEIGHT_DECAY, fused=True)
        for _ in range(epochs):
            for batch in torch.randperm(len(x)).split(BATCH):
                optimiser.zero_grad()
                cross_entropy(network(x[batch]), y[batch]).backward()
                optimiser.step()
    return lambda rows: network((rows - centre) / scale).detach()


def _class_means(fit: Labelled) -> Float[Tensor, "classes d_model"]:
    return torch.stack([fit.x[fit.y == c].mean(dim=0) for c in range(int(fit.y.max()) + 1)])
