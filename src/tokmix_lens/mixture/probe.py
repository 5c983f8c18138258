"""The Token-Mixture probe, as a scikit-learn classifier."""

import math
import warnings
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from tokmix_lens.activations.outsized_rows import fit_to_learn_from
from tokmix_lens.activations.repeats import Marks
from tokmix_lens.activations.rows import Activations, RowsLike, read_rows
from tokmix_lens.core.checks import check_choice, check_count, check_finite
from tokmix_lens.core.messages import argument, listing
from tokmix_lens.core.origin import Origin
from tokmix_lens.core.site import Site, parse_site
from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.core.unembedding import Unembedding, as_head, check_head
from tokmix_lens.core.views import Summarised, View, chips, fragment, place
from tokmix_lens.data.labels import as_column, composed, number_labels
from tokmix_lens.mixture.paper_recipe import solve_paper
from tokmix_lens.mixture.solver import Mixture, solve
from tokmix_lens.stats.same_text import joined
from tokmix_lens.steering.direction import Direction


class TokenMixtureProbe(Summarised, ClassifierMixin, BaseEstimator):
    """A linear classifier whose class vectors are non-negative sums of at most `k` LM-head tokens.

    This is `logits = h T' alpha + b` with `alpha >= 0`, the Token-Mixture paper's equation 3.

    Args:
        head: From `unembedding(model)`, or any `[vocab, d_model]` matrix of atoms.
        k: The most tokens to use, shared by all classes.
        solver: `"forward"` selects tokens and fits them to convergence; it stops early when no token helps,
            and at `d_model` tokens. `"paper"` is the paper's AdamW recipe, for any `k`.
        readable: For `"forward"`, prefer tokens that name their class, at a small cost in accuracy. If False,
            only accuracy counts.
        ridge: For `"forward"`, the penalty on the directions' length, relative to the activations' mean
            variance. `"auto"` chooses it on the training rows.
        epochs: For `"paper"`, passes over the data.
        seed: For `"paper"`, fixes the start and the batches. `"forward"` draws nothing.

    Attributes:
        tokens_: A row for each token and class that it has weight in, most important first: `token_id`,
            `token`, `label`, `weight`, `bytes`, and `importance`, the token's lead in that class over the
            others' mean, times how far the classes differ in its score. It is negative where the others weigh
            it more.
        n_tokens_: How many tokens are used.
        token_ids_: Those tokens, and with `weights_` `[n_tokens, classes]` the non-zero rows of `alpha`.
        classes_: The labels, sorted. `coef_` and `intercept_` are as in `LogisticRegression`.
        readability_: The tokens' mean score for naming their class, which compares sites of one model.
        ridge_: The penalty used, and `mean_` the mean of the rows.
        n_outsized_: How many rows `"forward"` left out of the fit for being over four times the usual length.
        origin_: Where the activations came from, and `site_` their site; None for plain arrays.
    """

    report_: pd.DataFrame
    sites_: pd.DataFrame
    split_: pd.Series
    beats_chance_: bool
    n_joined_: int

    def __init__(
        self,
        head: Unembedding | Float[Tensor, "vocab d_model"] | np.ndarray,
        k: int = 10,
        *,
        solver: str = "forward",
        readable: bool = True,
        ridge: float | str = "auto",
        epochs: int = 3,
        seed: int = 0,
    ) -> None:
        self.head = head
        self.k = k
        self.solver = solver
        self.readable = readable
        self.ridge = ridge
        self.epochs = epochs
        self.seed = seed

    def fit(self, X: RowsLike, y: Any) -> Self:
        """Fit on one site's activations and a label, of any type, for each row."""
        self.check_parameters()
        head = as_head(self.head)
        origin = X.origin if isinstance(X, Activations) else None
        check_head(head, origin)
        rows = _matrix(X, None, head.shape[1]).to(head.atoms)
        classes, class_ids = number_labels(y, len(rows))
        with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
            seen = head.view(rows, origin)
            if (seen.amax(dim=0) - seen.amin(dim=0)).max() <= 1e-5 * rows[0].abs().max():
                raise ValueError(
                    "Every row has the same activations, so there is nothing to fit. Check that the texts "
                    f"differ, and use a deeper site or {argument('pool', 'mean')}."
                )
            targets = torch.tensor(class_ids, device=rows.device)
            if self.solver == "paper":
                [[mixture]] = solve_paper(
                    seen[None],
                    targets,
                    head.atoms,
                    [int(self.k)],
                    epochs=int(self.epochs),
                    seed=int(self.seed),
                )
            else:
                ridge = None if self.ridge == "auto" else float(self.ridge)
                [mixture] = solve(seen, targets, head, [int(self.k)], ridge, readable=bool(self.readable))
            self.classes_, self.n_features_in_ = classes, head.shape[1]
            self.origin_: Origin | None = origin and replace(origin, basis=head.basis)
            self.site_ = origin.site if origin else None
            self._keep(mixture, head, rows, seen, targets)
        return self

    def check_parameters(self) -> None:
        """Refuse bad settings, as `fit` does before any work."""
        check_count("k", self.k)
        check_choice("solver", self.solver, ("forward", "paper"))
        if self.ridge != "auto" and not (isinstance(self.ridge, Real) and 0 < float(self.ridge) < math.inf):
            raise ValueError(f"ridge must be 'auto' or a positive number, but is {self.ridge!r}.")
        if self.solver == "paper" and self.ridge != "auto":
            raise ValueError("solver='paper' has no ridge penalty. Leave out ridge=.")
        if check_count("epochs", self.epochs) < 2:
            raise ValueError("epochs must be at least 2: the paper's recipe uses every token in the first.")

    def _keep(self, mixture: Mixture, head: Unembedding, rows: Tensor, seen: Tensor, y: Tensor) -> None:
        vectors = head.at_site(mixture.vectors, self.origin_)
        self.mean_ = rows.mean(dim=0).double().cpu().numpy()
        bias = mixture.bias - vectors @ torch.from_numpy(self.mean_)
        binary = len(self.classes_) == 2
        self._vectors = vectors
        self.coef_ = (vectors.diff(dim=0) if binary else vectors).numpy()
        self.intercept_ = (bias.diff() if binary else bias).numpy()
        self.ridge_, self.readability_, self.n_rows_ = mixture.ridge, mixture.readability, len(rows)
        self._marks = Marks(rows, self.origin_)

        kept = fit_to_learn_from(seen, y) | (self.solver == "paper")
        self.n_outsized_, seen, y = int((~kept).sum()), seen[kept], y[kept]
        means = torch.stack([seen[y == c].mean(dim=0) for c in range(len(self.classes_))])
        spread = torch.cat([(head.atoms[part] @ means.T).std(dim=1) for part in mixture.rows.split(4096)])
        importance = mixture.weights @ contrasts(len(self.classes_)) * spread.cpu()[:, None]
        order = importance.amax(dim=1).argsort(descending=True, stable=True)
        self.token_ids_ = head.token_ids[mixture.rows[order]].numpy()
        self.weights_ = mixture.weights[order].numpy()
        self.n_tokens_ = len(order)
        self._labels = head.vocabulary.table(self.token_ids_)
        token, label = np.nonzero(self.weights_)
        table = self._labels.iloc[token].assign(
            label=self.classes_[label],
            weight=self.weights_[token, label],
            importance=importance[order].numpy()[token, label],
        )
        table = table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)
        self.tokens_ = of_kind(
            "tokens", table[["token_id", "token", "label", "weight", "importance", "bytes"]]
        )
        self._directions: dict[Any, Direction] = {}
        for stale in ("report_", "sites_", "split_", "beats_chance_", "n_joined_", "_clusters"):
            self.__dict__.pop(stale, None)  # find_mixture's figures describe its own fit.

    def remember_clusters(self, X: RowsLike, clusters: np.ndarray) -> None:
        # Which of these rows a split must hold together, since rows alone don't show near repeats.
        self._clusters = Marks(self._rows_of(X), self.origin_), clusters

    def clusters_of_rows(self, X: RowsLike) -> np.ndarray:
        # A number for each row, shared by its repeats and by the rows that `find_mixture` kept with it.
        rows = self._rows_of(X)
        repeats = Marks(rows, self.origin_).numbers()
        marks, clusters = getattr(self, "_clusters", (self._marks, np.arange(self.n_rows_)))
        found = marks.find(rows)
        return joined(repeats, np.where(found >= 0, clusters[found], -1 - np.arange(len(rows))))

    def chance_notice(self) -> str:
        """What to say before anything else if `find_mixture` did not show that this probe beats chance."""
        if getattr(self, "beats_chance_", True):
            return ""
        own = self.report_.iloc[0]
        return (
            f"Not shown to beat chance: its tokens may be noise. Balanced accuracy on {own['n_test']} test "
            f"texts is {own['balanced']:.1%} ({own['balanced_low']:.1%} to {own['balanced_high']:.1%}), and "
            f"chance is {1 / len(self.classes_):.1%}."
        )

    def was_fitted_on(self, X: RowsLike) -> np.ndarray:
        """For each row, whether it was among those of the fit."""
        return self._marks.hold(self._rows_of(X))

    def decision_function(self, X: RowsLike) -> np.ndarray:
        """Logits `[n, classes]`; with two classes, the second's log-odds `[n]`."""
        rows = self._rows_of(X).cpu().double()
        if isinstance(X, Activations) and self.origin_ is not None:
            _compare_captures(self.origin_.tokenisation, X.origin.tokenisation)
        scores = (rows @ torch.from_numpy(self.coef_).T).numpy() + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: RowsLike) -> np.ndarray:
        """Probabilities, a column for each of `classes_`."""
        scores = self.decision_function(X)
        logits = np.column_stack([np.zeros_like(scores), scores]) if scores.ndim == 1 else scores
        return softmax(logits, axis=1)

    def predict(self, X: RowsLike) -> np.ndarray:
        """The likeliest label of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def score(self, X: RowsLike, y: Any, sample_weight: Any = None) -> float:
        """Accuracy, for labels of any type."""
        best = self.predict_proba(X).argmax(axis=1)
        known = pd.Index(list(map(composed, self.classes_)), tupleize_cols=False)
        truth = known.get_indexer(as_column(y, len(best), "labels").map(composed))
        if (truth < 0).all():
            raise ValueError(
                f"None of these labels is among the probe's classes, {listing(self.classes_.tolist())}."
            )
        return float(np.average(best == truth, weights=sample_weight))

    def direction(self, label: Any, *, site: Site | None = None) -> Direction:
        """A class's vector less the mean of the others'. `site` is needed only after a fit on a plain array.

        Each call gives the same object, so a notebook cell that steers with it replaces its earlier hook.
        """
        check_is_fitted(self)
        classes, label = list(map(composed, self.classes_.tolist())), composed(label)
        if label not in classes:
            raise ValueError(f"{label!r} is not a class of this probe. Choose one of {listing(classes, 20)}.")
        index = classes.index(label)
        if (index, site) not in self._directions:
            contrast = contrasts(len(classes))[index]
            self._directions[index, site] = Direction(
                contrast @ self._vectors,
                site,
                origin=self.origin_ or self._origin_at(site),
                name=str(label),
                tokens=self._labels.assign(weight=self.weights_ @ contrast.numpy()),
            )
        return self._directions[index, site]

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"{self.chance_notice()}\n{super().__repr__(N_CHAR_MAX)}".lstrip()

    def summary(self) -> View:
        if not hasattr(self, "tokens_"):
            settings = {"k": self.k, "solver": self.solver}
            return View(fragment("facts", "Token-Mixture probe, not yet fitted", settings))
        best, largest = self.tokens_.drop_duplicates("token_id"), self.tokens_["importance"].max()
        classes = [
            (label, chips(best[[each == label for each in best["label"]]], "importance", largest))
            for label in self.classes_
        ]
        report = self.report_.to_dict("records") if hasattr(self, "report_") else []
        where = f" in {place(self.origin_, self.site_)}" if self.origin_ else ""
        title = f"{self.n_tokens_:,} tokens{where}"
        n_joined = getattr(self, "n_joined_", 0)
        return View(fragment("probe", title, classes, report, self.chance_notice(), n_joined))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:  # scikit-learn's would show only the parameters.
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _rows_of(self, X: RowsLike) -> Float[Tensor, "n d_model"]:
        check_is_fitted(self)
        return _matrix(X, self.origin_, self.n_features_in_)

    def _origin_at(self, site: Site | None) -> Origin | None:
        if site is None:
            raise ValueError(
                "This probe was fitted on a plain array, which does not say where it came from. Fit on "
                "Activations, or pass direction(label, site=...) if the rows were not rescaled."
            )
        if not isinstance(self.head, Unembedding) or self.head.origin is None:
            return None
        site = parse_site(site, self.head.origin.n_layers)
        if site == "final":
            raise ValueError(
                "At 'final' the fit needs the final norm's gain. Fit on Activations, not their .tensor."
            )
        return replace(self.head.origin, site=site, basis=self.head.basis)


def contrasts(n_classes: int) -> Float[Tensor, "classes classes"]:
    """Row `c` takes class `c` less the mean of the others."""
    return (n_classes * torch.eye(n_classes, dtype=torch.float64) - 1) / (n_classes - 1)


def _compare_captures(fitted: dict[str, Any], given: dict[str, Any]) -> None:
    for option in ("pool", "chat", "bos"):
        if option in fitted and option in given and fitted[option] != given[option]:
            warnings.warn(
                f"The probe was fitted on activations with {option}={fitted[option]!r}, and these have "
                f"{option}={given[option]!r}, so its accuracy may not carry over. Capture them alike.",
                stacklevel=3,
            )


def _matrix(x: RowsLike, origin: Origin | None, width: int) -> Float[Tensor, "n d_model"]:
    rows = read_rows(x, origin, width, "These activations").detach()
    if rows.ndim != 2 or not len(rows):
        raise ValueError(
            f"Activations must have shape (n, {width}) with n >= 1, but have {tuple(rows.shape)}."
        )
    check_finite(rows, "Activations")
    return rows
