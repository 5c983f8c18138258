import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls
from sklearn.linear_model import Lasso

import tiny
import tokmix_lens as tml
from planted import noise


def matching_pursuit(vector, atoms, k):
    """The plain method: the nearest atom to what is left, then non-negative least squares."""
    chosen, left = [], vector
    for _ in range(k):
        chosen.append(int((atoms @ left / atoms.norm(dim=1)).argmax()))
        left = vector - torch.tensor(nnls(atoms[chosen].T, vector)[0]).float() @ atoms[chosen]
    return 1 - (left.square().sum() / vector.square().sum()).item()


@given(st.integers(0, 10**6), st.integers(1, 20), st.sampled_from([1e-4, 1, 1e4]))
def test_the_weights_are_the_best_for_their_tokens(seed, k, scale):
    atoms, vector = noise(300, 24, seed=seed) + 1, scale * noise(24, seed=seed + 1)
    found = tml.decompose(vector, atoms, k)
    chosen = atoms[found.tokens.token_id.tolist()].double()
    assert found.tokens.token_id.is_unique
    assert len(chosen) <= k
    assert (found.tokens.weight > 0).all()
    best = torch.tensor(nnls(chosen.T, vector.double())[0]) @ chosen
    assert (found.vector - best).norm() < 1e-3 * vector.norm()
    assert found.explained == pytest.approx(
        1 - ((vector - best).norm() / vector.norm()).item() ** 2, abs=1e-5
    )


def test_it_is_closer_than_matching_pursuit_and_a_batch_equals_its_rows():
    atoms, vectors = noise(3000, 96), noise(12, 96, seed=1)
    found = tml.decompose(vectors, atoms, 20)
    assert found.vector.shape == (12, 96)
    assert found.tokens.groupby("name").size().tolist() == [20] * 12
    lead = found.explained - torch.tensor([matching_pursuit(v, atoms, 20) for v in vectors])
    assert lead.min() > -1e-6
    assert lead.mean() > 1e-3
    tiny.assert_close(tml.decompose(vectors[5], atoms, 20).vector, found[5].vector)
    assert found[0].chance == pytest.approx(found.explained.mean().item(), abs=0.03)


def test_planted_tokens_come_back_largest_first_and_beat_chance():
    atoms = noise(3000, 96)
    found = tml.decompose(atoms[7] + 3 * atoms[99] + 2 * atoms[2000], atoms, 5)
    assert found.tokens.token_id.tolist() == [99, 2000, 7]
    assert found.tokens.weight.tolist() == pytest.approx([3, 2, 1], abs=1e-4)
    assert found.chance < 0.6 < 0.9999 < found.explained


@pytest.mark.parametrize("penalty", [0.01, 1, 10])
def test_the_lasso_is_scikit_learns(penalty):
    atoms, vector = noise(400, 24), noise(24, seed=1)
    plain = Lasso(penalty / 48, positive=True, fit_intercept=False, tol=1e-12, max_iter=10**6)
    wanted = plain.fit(atoms.T.double(), vector.double()).coef_
    found = tml.decompose(vector, atoms, lasso=penalty).tokens.sort_values("token_id")
    assert found.token_id.tolist() == wanted.nonzero()[0].tolist()
    assert found.weight.tolist() == pytest.approx(wanted[wanted > 0], abs=1e-5)


@pytest.mark.parametrize("site", [1, "final"])
def test_codes_are_named_and_steer_like_their_vectors(plain, site):
    conca, head = tiny.conca(site, seed=1), tml.unembedding(plain)
    one, several = tml.decompose(conca, head, 31, codes=5), tml.decompose(conca, head, 3, codes=[5, 9])
    assert (one.name, one.site, [each.name for each in several]) == ("code 5", site, ["code 5", "code 9"])
    assert several[0].explained < 0.9 < 0.999 < one.explained
    tiny.assert_close(
        *(tiny.log_probs(plain, hooks=[each.steer(4)]) for each in (one, conca.direction(5))), 0.05
    )
    with pytest.raises(ValueError, match="another model"):
        tml.decompose(conca, tml.unembedding(tiny.build("transformers", seed=1)))


def test_a_plain_vector_gets_its_site_later_and_survives_saving(plain, tmp_path):
    head = tml.unembedding(plain)
    found = tml.load(tml.decompose(noise(32) + 5, head, 31).save(tmp_path / "d"), model=plain)
    assert found.explained > 0.999  # The mean, which the model ignores, does not count against it.
    with pytest.raises(ValueError, match=r"direction\.at"):
        found.steer(4)
    wanted = tiny.log_probs(plain, hooks=[tml.Direction(found.vector, 1, model=plain).steer(4)])
    for hook in (found.steer(4, site=1), found.at(1).steer(4)):
        tiny.assert_close(tiny.log_probs(plain, hooks=[hook]), wanted)
    with pytest.raises(ValueError, match="another model"):
        tml.logits(tiny.build("transformers", seed=1), "a", hooks=[found.steer(4, site=1)])


@pytest.mark.parametrize(
    ("vectors", "options", "message"),
    [
        (noise(31), {}, "width 32"),
        (torch.ones(32), {}, "zero to the model"),
        (noise(32) * np.nan, {}, "finite"),
        (noise(2, 2, 32), {}, "shape"),
        (noise(32), {"k": 3, "lasso": 1}, "one of them"),
        (noise(32), {"lasso": 1e6}, "lasso below"),
        (noise(32), {"codes": 1}, "for a Dictionary"),
        (noise(32), {"site": "final"}, "gain"),
    ],
)
def test_bad_input(plain, vectors, options, message):
    with pytest.raises(ValueError, match=message):
        tml.decompose(vectors, tml.unembedding(plain), **options)


def test_words_make_a_direction_that_favours_them(plain):
    head, ids = tml.unembedding(plain), tiny.tokenizer()(" was the and")["input_ids"]
    made = tml.from_words({"was": 3, " the": 1}, head, against=["and"], site=-1)
    assert dict(zip(made.tokens.token_id, made.tokens.weight, strict=True)) == dict(
        zip(ids, [0.75, 0.25, -1], strict=True)
    )
    tiny.assert_close(made.vector, torch.tensor([0.75, 0.25, -1]) @ head.atoms[ids])
    moved = tiny.log_probs(plain, hooks=[made.steer(8)]) - tiny.log_probs(plain)
    assert (moved[:, ids[0]] > moved[:, ids[2]]).all()
    with pytest.raises(ValueError, match="'zyxxy' are not"):
        tml.from_words(["was", "zyxxy"], head)


@pytest.mark.parametrize("site", [1, "final"])
def test_tokens_are_removed_and_reweighted(plain, examples, site):
    head = tml.unembedding(plain)
    joy = (
        tml.TokenMixtureProbe(head, 4)
        .fit(tml.capture(plain, examples.text, site), examples.label)
        .direction("positive")
    )
    first = joy.tokens.iloc[0]
    less, more = joy.without(first.token, head), joy.reweighted({int(first.token_id): 2}, head)
    assert less.tokens.token.tolist() == joy.tokens.token[1:].tolist()
    tiny.assert_close((less + more).vector / 2, joy.vector)
    tiny.assert_differs(less.unit().vector, joy.unit().vector)
    with pytest.raises(ValueError, match="not among"):
        joy.without("no such token", head)
    with pytest.raises(ValueError, match="don't add up"):
        joy.without(first.token, tml.unembedding(plain, basis="raw"))
