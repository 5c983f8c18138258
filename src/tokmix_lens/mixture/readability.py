"""How well each token would name a class, judged from the head and the training rows alone.

A token reads well if it points along the class's own direction, if its near neighbours in the head do too,
and if it is a whole word. A token that only cancels noise fails the first, and a lucky oddity the second.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from tokmix_lens.core.kernels import product
from tokmix_lens.core.unembedding import Unembedding

_CANDIDATES = 600  # Over all classes.
_FEWEST_FOR_A_CLASS = 64
_NEIGHBOURS = 10
_RIDGE = 2.0  # In mean variances. So strong a ridge gives nearly the same direction on any sample.
_SAMPLED_ATOMS = 8192
_FRAGMENT, _CAPITALISED = 0.3, 0.1


class Readability(NamedTuple):
    """For each token."""

    scores: Float[Tensor, "vocab"]
    costs: Float[Tensor, "vocab"]
    """From 0 for the best token to 1."""
    leaders: Int[Tensor, "classes"]
    """The row of each class's best token."""


class _Prepared(NamedTuple):
    """What does not depend on the task."""

    weights: Float[Tensor, "vocab"]
    """How much of a word each token is, over its atom's length."""
    whitening: Float[Tensor, "d_model d_model"]
    """Discounts what most atoms share, so that neighbours are near in meaning and not just in frequency."""


_PREPARED: WeakKeyDictionary[Unembedding, _Prepared] = WeakKeyDictionary()


def readability(
    head: Unembedding, covariance: Float[Tensor, "d_model d_model"], target: Float[Tensor, "d_model classes"]
) -> Readability:
    """Score each token for the class that it suits best. All but a few hundred get 0.

    `covariance` is that of the rows, of mean variance 1, and `target` theirs with each class.
    """
    if head not in _PREPARED:
        _PREPARED[head] = _prepare(head)
    atoms, (weights, whitening) = head.atoms, _PREPARED[head]
    metric = covariance + _RIDGE * torch.eye(len(covariance)).to(covariance)
    directions = normalize(torch.cholesky_solve(target, torch.linalg.cholesky(metric)).T, dim=1).contiguous()
    count = min(len(atoms), max(_FEWEST_FOR_A_CLASS, _CANDIDATES // len(directions)))
    cosines, rows = ((atoms @ directions.T).T * weights).relu_().topk(count)
    scores, shares, leaders = torch.zeros_like(weights), torch.zeros_like(weights), []
    for own, some in zip(cosines, rows, strict=True):
        whitened = normalize(product(atoms[some], whitening), dim=1)
        support = (
            ((whitened @ whitened.T).fill_diagonal_(0) * own).topk(min(_NEIGHBOURS, count)).values.mean(dim=1)
        )
        found = own * support
        scores[some] = scores[some].maximum(found)
        # Of two classes, one's token serves both. With more, each needs its own, however plain another's are.
        best = found.max() if len(directions) > 2 else 1
        shares[some] = shares[some].maximum(found / (best + 1e-30))
        leaders.append(some[found.argmax()])
    return Readability(scores, 1 - shares / (shares.max() + 1e-30), torch.stack(leaders))


def _prepare(head: Unembedding) -> _Prepared:
    atoms = head.atoms
    sample = normalize(atoms[:: max(1, len(atoms) // _SAMPLED_ATOMS)], dim=1)
    shared = product(sample.T, sample) / len(sample)
    identity = torch.eye(len(shared)).to(shared)
    lower = torch.linalg.cholesky(shared + 0.3 / len(shared) * identity)
    words = atoms.new_tensor([_wordness(head.vocabulary.bytes_of(i)) for i in head.token_ids.tolist()])
    whitening = torch.linalg.solve_triangular(lower, identity, upper=False).T.contiguous()
    return _Prepared(words / head.lengths, whitening)


def _wordness(raw: bytes) -> float:
    text = raw.decode(errors="replace")
    letters = text.removeprefix(" ")
    if letters.isalpha() and letters.lower() == letters.upper():  # Many scripts without case have no spaces.
        return 1.0
    is_fragment = letters == text or not letters.isalpha() or len(letters) < 2
    return 1 - _FRAGMENT * is_fragment - _CAPITALISED * (not text.islower())
