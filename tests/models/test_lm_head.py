"""The atoms that `unembedding` reads from a model."""

import copy

import pytest
import torch

import tiny
import tokmix_lens as tml
from tiny import assert_close


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma"])
def test_atoms_equal_the_plain_formula_on_every_host(host, architecture):
    plain = tiny.build("transformers", architecture)
    gain = (plain.transformer.ln_f if architecture == "gpt2" else plain.model.norm).weight + (
        architecture == "gemma"
    )
    wanted = plain.lm_head.weight[: tiny.N_TOKENS] * gain
    if architecture == "gpt2":
        wanted = wanted - wanted.mean(dim=1, keepdim=True)
    assert_close(tml.unembedding(tiny.build(host, architecture)).atoms, wanted - wanted.mean(dim=0), 1e-5)


def test_pitfall_9_the_raw_basis_is_the_literal_head_or_is_refused(model, host, plain):
    if host.endswith("processed"):
        with pytest.raises(ValueError, match="from_pretrained_no_processing"):
            tml.unembedding(model, basis="raw")
        with pytest.raises(ValueError, match="needs activations from raw weights"):
            tml.TokenMixtureProbe(tml.unembedding(plain, basis="raw")).fit(
                tml.capture(model, tiny.TEXTS, 1), [0, 1, 0]
            )
    else:
        assert torch.equal(tml.unembedding(model, basis="raw").atoms, plain.lm_head.weight[: tiny.N_TOKENS])


def test_pitfall_26_padding_rows_are_never_chosen_and_added_tokens_can_be():
    model, words = tiny.build("transformers", "llama"), copy.deepcopy(tiny.tokenizer())
    words.add_tokens(["<added>"])
    best = torch.randn(32, generator=torch.Generator().manual_seed(0))
    model.lm_head.weight.data[710] = best
    model.lm_head.weight.data[700] = best + 0.2 * best.roll(1)
    x = torch.randn(500, 32, generator=torch.Generator().manual_seed(1))
    head = tml.unembedding(tml.attach(model, tokenizer=words), basis="raw")
    assert tml.TokenMixtureProbe(head, k=1).fit(x, x @ best > 0).tokens_.token.tolist() == ["<added>"]
    for solver in ("forward", "paper"):
        assert tml.TokenMixtureProbe(head, k=720, solver=solver).fit(x, x @ best > 0).token_ids_.max() == 700


def test_a_head_behind_a_projection_is_refused_but_its_blocks_can_be_steered():
    model = tiny.build("transformers", "opt", changes=tiny.PROJECTED_OPT)
    with pytest.raises(ValueError, match="behind a projection"):
        tml.unembedding(model)
    with pytest.raises(ValueError, match="no site 'final'"):
        tml.capture(model, tiny.TEXTS, "final")
    tiny.assert_differs(tiny.log_probs(model, hooks=[tiny.direction(model).steer(4)]), tiny.log_probs(model))


def test_pitfalls_26_27_each_host_offers_only_real_tokens_with_distinct_labels(model):
    head = tml.unembedding(model)
    assert head.token_ids.tolist() == list(range(tiny.N_TOKENS))
    assert head.vocabulary.table(head.token_ids).token.is_unique
