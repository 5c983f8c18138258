"""A dense code writes along the direction in which rows move with it."""

import pytest
import torch
from torch.nn.functional import cosine_similarity

import tiny
import tokmix_lens as tml
from planted import noise
from tiny import TEXTS, VARIANTS, assert_close, assert_differs, log_probs
from tokmix_lens.activations.training_data import as_training_data

CODES = [70, 3, 41]


def uneven_rows():
    """Rows that vary far more in some directions than in others, as a model's do."""
    return noise(3000, 16) * torch.logspace(0, -1.5, 16) @ noise(16, 16, seed=1) + 2


@pytest.mark.parametrize("kind", VARIANTS)
def test_a_codes_vector_is_the_regression_of_rows_on_it(kind):
    conca = tiny.trained(uneven_rows(), tiny.variant(kind))
    conca.site, rows = 1, as_training_data(uneven_rows()).sample.double()
    for code in CODES:
        design = torch.nn.functional.pad(conca.encode(rows, code).double(), (0, 1), value=1.0)
        slope = torch.linalg.lstsq(design, rows).solution[0].float()
        assert_close(conca.direction(code).vector, slope, 1e-3 * slope.norm())
        assert cosine_similarity(conca.decoder[code], slope, dim=0) < 0.98


def test_setting_codes_is_the_least_change_in_the_rows_own_metric():
    conca, rows = tiny.trained(uneven_rows()), as_training_data(uneven_rows()).sample.double()
    x, to = rows[:5].float(), torch.tensor([0.5, -0.2, 0.1])
    weight, covariance = (conca.gain[:, None] * conca.encoder)[CODES].double(), rows.T.cov()
    gap = (to - conca.encode(x, CODES)).double()
    wanted = gap @ torch.linalg.solve(weight @ covariance @ weight.T, weight @ covariance)
    assert_close(conca.clamp(CODES, to, site=1, include_first=True)(x) - x, wanted.float(), 1e-2)


def test_a_code_that_levels_off_along_its_vector_still_reaches_its_target():
    conca, x = tiny.trained(uneven_rows(), tiny.variant("layer", bias_init=0, steps=1)), uneven_rows()[:50]
    limit = conca.encode(x[:1] + 1e5 * conca.vectors[3], 3).item()
    to = torch.tensor(1.1 * limit, requires_grad=True)
    moved = conca.clamp(3, to, site=1, include_first=True)(x)
    assert_close(conca.encode(moved, 3), to.expand(50, 1), 1e-2)
    assert torch.autograd.grad(conca.encode(moved, 3).mean(), to)[0].item() == pytest.approx(1, abs=1e-2)


def test_all_that_describes_a_code_uses_its_vector(plain):
    conca, head = tiny.conca(), tml.unembedding(plain)
    own, decoded = conca.direction(3), tml.Direction(conca.decoder[3], origin=conca.origin)
    assert tml.nearest_features(own, conca).iloc[0].tolist() == pytest.approx([3, 1], abs=1e-5)
    assert tml.nearest_features(decoded, conca).cosine[0] < 0.98
    tokens = tml.decompose(own, head, 4).tokens.token_id.tolist()
    assert tml.decompose(conca, head, 4, codes=3).tokens.token_id.tolist() == tokens
    assert tml.decompose(decoded, head, 4).tokens.token_id.tolist() != tokens
    card = tml.show_concept(plain, conca, 3, tiny.token_rows(), k=4)._repr_html_()
    assert f"{tml.decompose(own, head, 4).explained:.1%}" in card


def test_the_recorded_gradient_is_that_of_a_clamp(plain):
    conca = tiny.conca()
    with conca.record(plain, 3, grad=True) as seen:
        log_probs(plain, TEXTS[1], grad=True)[0, 5].backward()
    to = seen.codes[-1].detach().requires_grad_()
    log_probs(plain, TEXTS[1], hooks=[conca.clamp(3, to, positions="last")], grad=True)[0, 5].backward()
    assert seen.grad[-1].item() == pytest.approx(to.grad.item(), rel=1e-3)


def test_both_spellings_of_all_codes_agree_and_ablate_takes_a_level(model):
    conca, source = tiny.conca(width=24), tml.capture(model, TEXTS[::-1], 1)
    whole = log_probs(model, hooks=[conca.patch(None, source)])
    assert torch.equal(log_probs(model, hooks=[conca.patch(range(24), source)]), whole)
    assert_differs(whole, log_probs(model))
    zeroed = tml.capture(model, TEXTS, 1, hooks=[conca.ablate(1, to=0)])
    assert_close(conca.encode(zeroed, 1), torch.zeros(3, 1))
