"""The classifiers that a mixture is reported beside."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor

_INVERSE_PENALTIES = (1e-4, 1e-3, 3e-3, 1e-2, 1e-1, 1.0, 10.0)


class Labelled(NamedTuple):
    """Rows and their class numbers."""

    x: Float[Tensor, "n d_model"]
    y: Int[Tensor, "n"]


def difference_in_means(fit: Labelled, x: Float[Tensor, "m d_model"]) -> np.ndarray:
    """Predict the class with the nearest mean: for two classes, a cut halfway along their difference."""
    means = torch.stack([fit.x[fit.y == c].mean(dim=0) for c in range(int(fit.y.max()) + 1)])
    return torch.cdist(x.double(), means.double()).argmin(dim=1).numpy()


def dense_probe(train: Labelled, validation: Labelled, x: Float[Tensor, "m d_model"]) -> np.ndarray:
    """Predict by logistic regression on every dimension.

    Its penalty, and whether dimensions are scaled together or each alone, are chosen on the validation rows.
    It is then refitted on both sets.
    """
    centre, spread = train.x.mean(dim=0), train.x.std(dim=0)
    shared = spread.square().mean().sqrt()
    tried = []
    for scale in (shared, spread.clamp(min=1e-3 * shared)):
        fit_x, check_x = (((part.x - centre) / scale).numpy() for part in (train, validation))
        probe = LogisticRegression(max_iter=200, warm_start=True)
        for c in _INVERSE_PENALTIES:
            with warnings.catch_warnings():  # The search only ranks settings; the refit below converges.
                warnings.simplefilter("ignore", ConvergenceWarning)
                probe.set_params(C=c).fit(fit_x, train.y.numpy())
            tried.append((probe.score(check_x, validation.y.numpy()), -c, scale))
    _, minus_c, scale = max(tried, key=lambda entry: entry[:2])
    both_x, both_y = torch.cat([train.x, validation.x]), torch.cat([train.y, validation.y])
    probe = LogisticRegression(C=-minus_c, max_iter=5000).fit(
        ((both_x - centre) / scale).numpy(), both_y.numpy()
    )
    return probe.predict(((x - centre) / scale).numpy())
