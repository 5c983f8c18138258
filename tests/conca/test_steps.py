import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokmix_lens as tml
from benchmarks.conca import formula as conca_formula
from tokmix_lens.conca import surrogate_collapsed_step
from tokmix_lens.conca.config import NORMS, SURROGATES
from tokmix_lens.conca.objective import Weights, share_of
from tokmix_lens.conca.surrogate_collapsed_step import collapsed_step
from tokmix_lens.conca.surrogate_objective import Surrogate
from tokmix_lens.conca.surrogate_plain_step import plain_step
from tokmix_lens.core.torchrun import Ranks


def problem(config, d_model, dtype=torch.float64):
    generator = torch.Generator().manual_seed(config.seed)
    first = Surrogate(config, d_model).initial_weights(torch.empty(0, d_model))
    moved = (w + 0.2 * torch.randn(w.shape, generator=generator) for w in first)
    rows = 1 + torch.randn(config.batch_size, d_model, generator=generator)
    return Weights(*(w.to(dtype) for w in moved)), rows.to(dtype)


def results(step, weights, rows, config):
    out = Weights(*(torch.full_like(w, torch.nan) for w in weights))
    return [*step(weights, share_of(rows, config, Ranks(), 0), config, out), *out]


def by_formula(weights, rows, config):
    leaves = [w.clone().requires_grad_() for w in weights]
    error, cost = conca_formula.terms(leaves, rows, config, share_of(rows, config, Ranks(), 0).kept)
    return [error, cost, *torch.autograd.grad(error + config.alpha * cost, leaves, materialize_grads=True)]


@pytest.mark.parametrize("penalty_rows", [None, 11])
@pytest.mark.parametrize("surrogate", SURROGATES)
@pytest.mark.parametrize("norm", NORMS)
def test_both_steps_equal_plain_autograd(norm, surrogate, penalty_rows, monkeypatch):
    monkeypatch.setitem(surrogate_collapsed_step._TILE, "cpu", (10, 7))  # Tiles that divide nothing evenly.
    config = tml.ConCAConfig(
        objective="surrogate",
        width=96,
        norm=norm,
        surrogate=surrogate,
        alpha=0.3,
        batch_size=40,
        penalty_rows=penalty_rows,
    )
    weights, rows = problem(config, 9)
    for step in [plain_step] + [collapsed_step] * (norm != "dropout"):
        torch.testing.assert_close(
            results(step, weights, rows, config), by_formula(weights, rows, config), atol=1e-9, rtol=0
        )


@given(
    norm=st.sampled_from(NORMS[:3]),
    groups=st.integers(1, 5),
    size=st.integers(3, 9),
    d_model=st.integers(1, 12),
    batch_size=st.integers(3, 20),
    seed=st.integers(0, 999),
)
def test_the_collapsed_step_at_any_shape(norm, groups, size, d_model, batch_size, seed):
    config = tml.ConCAConfig(
        objective="surrogate",
        width=groups * size,
        norm=norm,
        groups=groups,
        batch_size=batch_size,
        alpha=0.1,
        seed=seed,
    )
    weights, rows = problem(config, d_model)
    torch.testing.assert_close(
        results(collapsed_step, weights, rows, config),
        by_formula(weights, rows, config),
        atol=1e-8,
        rtol=1e-8,
    )


@pytest.mark.parametrize("norm", NORMS[:3])
def test_float32_kernels_agree_with_float64(norm):
    config = tml.ConCAConfig(objective="surrogate", width=2048, norm=norm, batch_size=512, alpha=0.1)
    weights, rows = problem(config, 256, torch.float32)
    wanted = by_formula([w.double() for w in weights], rows.double(), config)
    for found, exact in zip(results(collapsed_step, weights, rows, config), wanted, strict=True):
        assert (found - exact).norm() < 1e-4 * exact.norm()


def test_the_sampled_penalty_is_unbiased():
    exact = tml.ConCAConfig(objective="surrogate", width=32, batch_size=24, alpha=5.0, penalty_rows=None)
    sampled = tml.ConCAConfig(objective="surrogate", width=32, batch_size=24, alpha=5.0, penalty_rows=6)
    weights, rows = problem(exact, 5)
    draws = [results(collapsed_step, weights, rows.roll(i, 0), sampled) for i in range(0, 24, 6)]
    wanted = results(collapsed_step, weights, rows, exact)
    torch.testing.assert_close([sum(parts) / 4 for parts in zip(*draws, strict=True)], wanted)
    assert not torch.allclose(draws[0][2], wanted[2])


def test_the_collapsed_step_makes_no_array_of_all_codes():
    config = tml.ConCAConfig(objective="surrogate", width=4096, batch_size=4096, penalty_rows=None)
    weights, rows = problem(config, 8, torch.float32)
    largest = {}
    for step in (collapsed_step, plain_step):
        with torch.profiler.profile(profile_memory=True) as profile:
            results(step, weights, rows, config)
        largest[step] = max(event.self_cpu_memory_usage for event in profile.events())
    assert 8 * largest[collapsed_step] < 4 * 4096**2 <= largest[plain_step]


def test_the_step_is_chosen_by_size():
    def is_plain(config, device="cpu"):
        return Surrogate(config, 512, device).holds_all_codes()

    assert not is_plain(tml.ConCAConfig(objective="surrogate", norm="layer"))
    assert not is_plain(tml.ConCAConfig.paper())
    assert not is_plain(tml.ConCAConfig.paper(), "cuda")
    for changes in ({"batch_size": 64}, {"width": 128}, {"norm": "dropout"}, {"step": "plain"}):
        assert is_plain(tml.ConCAConfig(objective="surrogate", **changes))
