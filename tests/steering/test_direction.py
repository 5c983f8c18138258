"""A direction's verbs, scores and arithmetic."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
import tokmix_lens as tml
from tiny import TEXTS, assert_close, assert_differs, log_probs
from tokmix_lens.models.measure_origin import NEUTRAL_TEXT

CLEAN, CORRUPT = [[0, 300, 410, 350], [0, 512, 333]], [[0, 301, 420, 350], [0, 600, 334]]


def test_alpha_counts_sixteenths_of_the_typical_norm():
    model = tiny.build("transformers", "llama")
    typical = tml.capture(model, NEUTRAL_TEXT, 1, pool="tokens").tensor.norm(dim=1).quantile(0.5)
    joy, zeros = 7 * tiny.direction(model), torch.zeros(1, 1, 32)
    assert joy.steer(alpha=4)(zeros).norm() == pytest.approx(typical.item() / 4, rel=1e-4)
    assert joy.steer(alpha=4, units="raw")(zeros).norm() == pytest.approx(4)


def test_ablation_zeroes_the_score_except_at_the_first_position(model):
    joy = tiny.direction(model)
    clean = joy.token_scores(model, TEXTS, include_first=True)
    ablated = joy.token_scores(model, TEXTS, include_first=True, hooks=[joy.ablate(to=0.5)])
    first = clean.position == 0
    assert "".join(clean.query("text == 1").token) == "<|end|>" + TEXTS[1]
    assert ablated.score[first].tolist() == clean.score[first].tolist()
    assert ablated.score[~first].to_numpy() == pytest.approx(0.5, abs=1e-5)
    assert clean.score[~first].std() > 0.1


@given(st.integers(0, 10**6), st.floats(-20, 20), st.sampled_from([torch.float32, torch.float64]))
def test_edits_keep_the_rest_and_leave_their_input_alone(seed, alpha, dtype):
    generator = torch.Generator().manual_seed(seed)
    vector, source = torch.randn(2, 8, generator=generator)
    stream = torch.randn(2, 3, 8, generator=generator, dtype=dtype)
    joy, kept = tml.Direction(vector, site=0), stream.clone()
    unit = (vector / vector.norm()).to(dtype)
    for hook, score in (
        (joy.steer(alpha, units="raw"), stream @ unit + alpha),
        (joy.ablate(include_first=True), torch.zeros_like(stream @ unit)),
        (joy.patch(source, include_first=True), (source.to(dtype) @ unit).expand(2, 3)),
    ):
        assert_close(hook(stream), stream + (score - stream @ unit)[..., None] * unit)
        assert torch.equal(stream, kept)


def test_patching_token_by_token_takes_only_the_component(model):
    joy = tiny.direction(model)
    source, own = (tml.capture(model, rows, 1, pool="tokens") for rows in (CLEAN, CORRUPT))
    patched = tml.capture(model, CORRUPT, 1, pool="tokens", hooks=[joy.patch(source)], batch_tokens=1)
    assert_close(joy(patched), joy(source))
    assert_differs(joy(own), joy(source))
    assert torch.linalg.matrix_rank(patched.tensor - own.tensor, atol=1e-4) == 1
    assert_close(log_probs(model, CORRUPT, hooks=[joy.patch(own)]), log_probs(model, CORRUPT))
    hooks = [joy.patch(source)]
    assert tml.generate(model, CORRUPT, hooks=hooks) == tml.generate(
        model, CORRUPT, hooks=hooks, use_cache=False
    )


def test_patching_from_a_padded_tensor_and_at_the_last_token(plain):
    joy = tiny.direction(plain)
    tokens, last = (tml.capture(plain, CLEAN, 1, pool=pool) for pool in ("tokens", "last"))
    padded = torch.zeros(2, 4, 32)
    padded[0, 1:], padded[1, 2:] = tokens.tensor.split([3, 2])
    assert_close(*(log_probs(plain, CORRUPT, hooks=[joy.patch(source)]) for source in (padded, tokens)))
    for hook in (joy.patch(tokens, positions="last"), joy.patch(last.tensor)):
        assert_close(*(log_probs(plain, TEXTS[:2], hooks=[each]) for each in (hook, joy.patch(last))))


def test_a_source_that_does_not_line_up_is_refused(plain):
    joy, source = tiny.direction(plain), tml.capture(plain, CLEAN, 1, pool="tokens")
    for texts, options, message in (
        (CORRUPT[::-1], {}, "equal lengths"),
        (TEXTS, {}, "has 2 rows, but the batch has 3"),
        (CORRUPT, {"positions": 0}, "include_first=True"),
        (CORRUPT, {"positions": "generated"}, "nothing for positions='generated'"),
    ):
        with pytest.raises(ValueError, match=message):
            tml.logits(plain, texts, hooks=[joy.patch(source, **options)])


def test_gradients_match_finite_differences(model):
    joy = tiny.direction(model).requires_grad_()
    alpha, source = torch.tensor(3.0, requires_grad=True), torch.ones(32, requires_grad=True)

    def value():
        hooks = [joy.steer(alpha), joy.patch(source, positions="last")]
        return log_probs(model, hooks=hooks, grad=True)[:, 300].sum()

    for leaf, gradient in zip(
        (joy.vector, alpha, source), torch.autograd.grad(value(), (joy.vector, alpha, source)), strict=True
    ):
        step = 0.05 * gradient / gradient.norm()
        leaf.data += step
        up = value().item()
        leaf.data -= 2 * step
        down = value().item()
        leaf.data += step
        assert (up - down) / 0.1 == pytest.approx(gradient.norm().item(), rel=0.05)


def test_arithmetic_keeps_vector_and_tokens_in_step(plain, examples):
    head, acts = tml.unembedding(plain), tml.capture(plain, examples.text, 1, pool="mean")
    joy = tml.TokenMixtureProbe(head, k=4).fit(acts, examples.label).direction("positive")
    long = tml.TokenMixtureProbe(head, k=4).fit(acts, examples.text.str.len() > 50).direction(True)
    mixed = sum([2 * joy - long / 4, -joy.unit()])
    assert_close(mixed.vector, 2 * joy.vector - long.vector / 4 - joy.vector / joy.vector.norm())
    assert_close(
        torch.tensor(mixed.tokens.weight.tolist()) @ head.atoms[mixed.tokens.token_id.tolist()], mixed.vector
    )
    with pytest.raises(ValueError, match="came from site 2"):
        joy + tiny.direction(plain, site=2)
    with pytest.raises(ValueError, match="point somewhere"):
        joy - joy


def test_pitfall_7_another_site_is_refused_unless_asked_for(model):
    joy = tiny.direction(model, site=1)
    elsewhere = tml.capture(model, TEXTS, 2)
    for use in (
        lambda: joy.steer(site=2),
        lambda: joy.ablate(site="blocks.1.hook_resid_pre"),
        lambda: joy(elsewhere),
        lambda: joy.patch(elsewhere),
    ):
        with pytest.raises(ValueError, match="came from site"):
            use()
    there = tml.Direction(joy.vector, 2, model=model)
    assert torch.equal(
        log_probs(model, hooks=[joy.steer(site=-1, transfer=True)]), log_probs(model, hooks=[there.steer()])
    )
    if hasattr(model, "cfg"):
        with pytest.raises(ValueError, match=r"belongs at blocks\.1"):
            model.run_with_hooks(TEXTS[1], fwd_hooks=[("blocks.2.hook_resid_post", joy.steer()[1])])


def test_a_direction_from_another_model_is_refused_unless_asked_for(model):
    same_head = tiny.build("transformers")
    tiny.randomise(same_head.transformer.h[0], seed=5)
    for other, cause in (
        (tiny.build("transformers", seed=1), "heads have different weights"),
        (same_head, "different activations"),
        (tiny.build("transformers", changes=(("num_hidden_layers", 2),)), "2 blocks of width 32 against 3"),
    ):
        joy = tiny.direction(other)
        with pytest.raises(ValueError, match=f"another model.*{cause}.*transfer=True"):
            tml.attach(model).add_hook(joy.steer(alpha=4))
    assert_differs(log_probs(model, hooks=[joy.steer(alpha=4, transfer=True)]), log_probs(model))


def test_pitfall_9_what_cannot_be_converted_exactly_is_refused(plain):
    with pytest.raises(ValueError, match="no counterpart"):
        tml.attach(tiny.build("bridge-processed")).add_hook(tiny.direction(plain, "final").steer())


def test_a_plain_vector_takes_its_unit_from_the_model_that_it_meets(plain):
    known = tiny.direction(plain)
    bare = tml.Direction(known.vector.numpy(), site=1)
    assert torch.equal(log_probs(plain, hooks=[bare.steer(4)]), log_probs(plain, hooks=[known.steer(4)]))
    with pytest.raises(ValueError, match="units='raw'"):
        bare.steer(4)(torch.zeros(1, 1, 32))
    with pytest.raises(ValueError, match="width 5"):
        plain.add_hook(tml.Direction(torch.ones(5), site=1).steer(4))


@pytest.mark.parametrize("alpha", [float("nan"), "4", None, torch.ones(2, 2)])
def test_a_bad_alpha_is_refused(alpha):
    with pytest.raises(ValueError, match="alpha must be one finite number"):
        tml.Direction(torch.ones(4), site=0).steer(alpha)
