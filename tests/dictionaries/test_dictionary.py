import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
import tokmix_lens as tml
from tiny import TEXTS, VARIANTS, assert_close, assert_differs, log_probs

conca_at = functools.cache(tiny.conca)
CODES = [17, 3, 10]
NARROW = 24  # With fewer codes than dimensions, no dictionary's splice is the identity.
PAIR = [[0, 5, 6, 7, 8], [0, 9, 10]], [[0, 11, 12, 13, 14], [0, 15, 16]]


def rows(model, site, texts=TEXTS, **options):
    return tml.capture(model, texts, site, pool="tokens", **options)


def every_verb(conca, model):
    source = tml.capture(model, TEXTS[::-1], conca.site)
    return [
        conca.splice(),
        conca.steer(3, alpha=4),
        conca.ablate(CODES),
        conca.clamp(CODES, [1.0, -1.0, 0.5], positions="last"),
        conca.patch(CODES, source),
        conca.patch(None, source),
    ]


@pytest.mark.parametrize("kind", VARIANTS)
@pytest.mark.parametrize("site", ["embed", 1, "final"])
def test_splice_puts_the_reconstruction_in_place_and_spares_the_first_position(plain, site, kind):
    conca = conca_at(site, kind=kind, width=NARROW)
    before, after = (rows(plain, site, hooks=hooks, include_first=True) for hooks in ([], [conca.splice()]))
    first = torch.tensor(before.rows.position.to_numpy() == 0)
    assert torch.equal(after.tensor[first], before.tensor[first])
    assert_close(after.tensor[~first], conca.decode(conca.encode(before))[~first])
    assert_differs(after.tensor, before.tensor)


@pytest.mark.parametrize("kind", VARIANTS)
@pytest.mark.parametrize("site", [1, "final"])
def test_codes_reach_their_targets_by_a_move_along_their_vectors(model, site, kind):
    conca, before = conca_at(site, kind=kind), rows(model, site, PAIR[0])
    source = rows(model, site, PAIR[1])
    for hook, wanted in [
        (conca.ablate(CODES), conca.level("off")[CODES]),
        (conca.clamp(CODES), conca.level("on")[CODES]),
        (conca.clamp(CODES, [1.5, -1, 0]), torch.tensor([1.5, -1, 0])),
        (conca.patch(CODES, source), conca.encode(source)[:, CODES]),
    ]:
        after = rows(model, site, PAIR[0], hooks=[hook])
        assert_close(conca.encode(after)[:, CODES], wanted.expand(len(after), -1), 1e-3)
        move, vectors = conca.read(after) - conca.read(before), conca.vectors[CODES]
        assert_close(move @ vectors.pinverse() @ vectors, move, 1e-3)
        naive = conca.read(before) + (wanted - conca.encode(before)[:, CODES]) @ conca.decoder[CODES]
        assert_differs(conca.encode(naive)[:, CODES], wanted, 0.1)


@given(
    kind=st.sampled_from(VARIANTS),
    codes=st.lists(st.integers(0, 127), min_size=1, max_size=6, unique=True),
    start=st.integers(0, 1000),
)
def test_any_few_codes_can_be_taken_from_any_rows(kind, codes, start):
    conca, every = conca_at(kind=kind), tiny.token_rows().tensor
    x, source = every[None, start : start + 9], every[start + 50]
    edited = conca.patch(codes, source, include_first=True)(x)
    assert_close(conca.encode(edited)[0, :, codes], conca.encode(source)[codes].expand(9, -1), 1e-3)


@pytest.mark.parametrize("kind", VARIANTS)
def test_an_edit_that_changes_no_code_changes_no_logit(model, kind):
    conca, own = conca_at(kind=kind, width=NARROW), rows(model, 1)
    clean, last = log_probs(model), conca.encode(tml.capture(model, TEXTS[1], 1))[0, CODES]
    for hook in (conca.patch(CODES, own), conca.patch(None, own), conca.steer(3, alpha=0)):
        assert_close(log_probs(model, hooks=[hook]), clean)
    assert_close(log_probs(model, TEXTS[1], hooks=[conca.clamp(CODES, last, positions="last")])[0], clean[1])
    assert_differs(log_probs(model, hooks=[conca.splice()]), clean)


@pytest.mark.parametrize("made_on", ["transformers", "bridge-processed"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("site", [1, "final"])
def test_pitfall_9_every_verb_acts_alike_on_raw_and_processed_weights(site, architecture, made_on):
    conca, raw = conca_at(site, made_on, architecture, width=NARROW), tiny.build("transformers", architecture)
    wanted = [log_probs(raw, hooks=[hook]) for hook in every_verb(conca, raw)]
    for host in tiny.HOSTS[1:]:
        model = tiny.build(host, architecture)
        assert_close(conca.encode(rows(model, site)), conca.encode(rows(raw, site)), 1e-3)
        for hook, expected in zip(every_verb(conca, model), wanted, strict=True):
            assert_close(log_probs(model, hooks=[hook]), expected, 1e-3)
            assert_differs(expected, log_probs(raw))


def test_at_final_results_come_in_the_coordinates_of_the_activations_given():
    conca, processed = conca_at("final", width=NARROW), tiny.build("bridge-processed")
    acts, spliced = (rows(processed, "final", hooks=hooks) for hooks in ([], [conca.splice()]))
    for found in (conca(acts), conca.decode(conca.encode(acts)), conca.decode(conca.encode(acts) * 1, acts)):
        assert_close(found, spliced.tensor)
    for hook in (conca.patch(3, acts.tensor[0]), conca.direction(3).patch(acts.tensor[0])):
        with pytest.raises(ValueError, match="is a plain tensor"):
            log_probs(processed, hooks=[hook])


def test_verbs_hold_through_the_hosts_own_generate(model):
    conca, ids = conca_at(), torch.tensor([[0, 5, 6, 7]])
    clean = tiny.own_generate(tml.attach(model), ids, 6)
    with model.add_hook(conca.clamp(3, 4.0, positions="generated")):
        with conca.record(model, 3) as seen:
            cached = tiny.own_generate(model, ids, 6)
        assert torch.equal(cached, tiny.own_generate(model, ids, 6, cache=False))
    assert seen.rows.position.tolist() == list(range(1, 9))
    assert_close(seen.codes[2:, 0], torch.full((6,), 4.0), 1e-3)
    assert (seen.codes[:2] < 3.9).all()
    assert torch.equal(tiny.own_generate(model, ids, 6), clean)


def test_hooks_on_the_same_codes_replace_each_other_and_others_compose(plain):
    conca = conca_at()
    tml.attach(plain)
    for hook in (
        conca.steer(3, alpha=9),
        conca.steer(4),
        conca.steer(3, alpha=2),
        conca.clamp([1, 2]),
        conca.clamp([2, 1], 0),
    ):
        plain.add_hook(hook)
    assert len(tml.active_hooks(plain)) == 3
    found = log_probs(plain)
    tml.clear_hooks(plain)
    wanted = [conca.direction(3).steer(alpha=2), conca.direction(4).steer(), conca.clamp([1, 2], 0)]
    assert_close(found, log_probs(plain, hooks=wanted))
    assert torch.equal(conca.direction(3).vector, conca.vectors[3])


@pytest.mark.parametrize("site", [1, "final"])
def test_recorded_codes_take_gradients_and_disturb_nothing(model, site):
    conca, joy = conca_at(site), tiny.direction(model, 0)

    def run(*hooks):
        alpha = torch.tensor(1.0, requires_grad=True)
        return alpha, tml.logits(model, TEXTS, hooks=[joy.steer(alpha), *hooks], grad=True).log_softmax(1)[
            :, 5
        ].sum()

    alpha, clean = run()
    clean.backward()
    with conca.record(model, CODES, grad=True) as seen:
        watched, loss = run()
    assert torch.equal(loss, clean)
    loss.backward(retain_graph=True)
    assert_close(watched.grad, alpha.grad)
    steered = rows(model, site, hooks=[joy.steer(1)])
    assert_close(seen.codes, conca.encode(steered, CODES))
    assert seen.rows[["text", "position"]].equals(steered.rows[["text", "position"]])

    length = torch.zeros((), requires_grad=True)
    run(conca.steer(CODES[0], length, units="raw", include_first=False))[1].backward()
    assert_close(seen.grad[:, 0].sum(), length.grad * conca.vectors[CODES[0]].norm())
    assert torch.autograd.grad(seen.codes.sum(), watched)[0].abs() > 1e-3


def test_a_recording_keeps_no_graph_unless_asked(plain):
    with conca_at().record(plain) as seen:
        plain(torch.tensor([[0, 5, 6]]))
    assert seen.codes.shape == (2, 128)
    assert not seen.codes.requires_grad
    with pytest.raises(ValueError, match="grad=True"):
        _ = seen.grad


@pytest.mark.parametrize("kind", VARIANTS)
def test_gradients_through_a_clamp_are_exact(kind):
    conca = tiny.conca(kind=kind).double()
    x = tiny.token_rows().tensor[None, :2].double().requires_grad_()
    to = torch.tensor([2.0, -1.0, 0.3], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, to: conca.clamp(CODES, to, include_first=True)(x), (x, to))


def test_a_half_precision_model_keeps_its_dtype():
    conca, half = conca_at(), tiny.build("transformers", dtype=torch.bfloat16)
    assert_close(conca.encode(rows(half, 1, hooks=[conca.clamp(3, 2.0)]), 3).mean(), torch.tensor(2.0), 0.02)


def test_a_dictionary_from_a_plain_tensor_needs_a_site(plain):
    conca = tiny.trained(tiny.token_rows().tensor)
    with pytest.raises(ValueError, match="knows no site"):
        conca.splice()
    hooks = [conca.splice(site=1), conca.steer(3, site=1)]
    conca.site = 1
    assert_close(log_probs(plain, hooks=hooks), log_probs(plain, hooks=[conca.splice(), conca.steer(3)]))
    with pytest.raises(ValueError, match="not from this dictionary's site"):
        conca.encode(tiny.token_rows(0))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda c, m: c.ablate(128), "from 0 to 127"),
        (lambda c, m: c.steer([1, 1]), "distinct"),
        (lambda c, m: c.direction(1.5), "from 0 to 127"),
        (lambda c, m: c.clamp([1, 2], [1.0, 2.0, 3.0]), "one finite number or 2"),
        (lambda c, m: c.clamp(1, "high"), "to must be one of"),
        (lambda c, m: c.ablate(range(40)), "can't set 40 dense codes"),
        (lambda c, m: c.splice(site=0), "site 1, not site 0"),
        (lambda c, m: c.encode(tiny.token_rows(0)), "site 0, not site 1"),
        (lambda c, m: c.decode(torch.ones(5)), "width 128"),
        (lambda c, m: log_probs(m, hooks=[conca_at(kind="layer").clamp(3, 1000.0)]), "a norm bounds"),
        (lambda c, m: log_probs(tiny.build("transformers", seed=1), hooks=[c.splice()]), "another model"),
    ],
)
def test_bad_input(plain, use, message):
    with pytest.raises(ValueError, match=message):
        use(conca_at(), plain)


def test_top_contexts_equal_a_full_sort(plain, tmp_path):
    conca, texts = conca_at(), [f"{i}: {text}" for i, text in enumerate(tiny.corpus(40))]
    store = tml.capture(plain, texts, 1, pool="tokens", to=tmp_path / "whole", shard_tokens=300)
    values, numbers = conca.encode(store).T.topk(4, dim=1)
    live = tml.stream(plain, texts, 1, memory=20_000)
    for acts in (store, store[::-1], live):
        table = conca.top_contexts(acts, plain, k=4, window=3)
        assert_close(torch.tensor(table.value.to_numpy()), values.flatten())
        for row in table[::17].itertuples():
            ids = tml.tokenize(plain, texts[row.text]).ids[0]
            assert_close(
                conca.encode(rows(plain, 1, texts[row.text]))[row.position - 1, row.code].item(), row.value
            )
            assert row.token == tiny.tokenizer().decode(ids[row.position])
            assert row.before + row.token + row.after == tiny.tokenizer().decode(
                ids[max(1, row.position - 3) : row.position + 4]
            )
    cut = tml.capture(plain, texts, 1, pool="tokens", to=tmp_path / "cut", shard_tokens=20, max_length=8)
    both = conca.top_contexts(cut, plain).merge(
        conca.top_contexts(cut[:], plain), on=["code", "text", "position"]
    )
    assert len(both) > 1200
    assert ((both.before_x == both.before_y) & (both.after_x == both.after_y)).all()
    chosen = conca.top_contexts(store, plain, CODES, k=1)
    assert (chosen.code.tolist(), chosen.text.tolist()) == (
        CODES,
        store.rows.text[numbers[CODES, 0].numpy()].tolist(),
    )
    with pytest.raises(ValueError, match="pool='tokens'"):
        conca.top_contexts(tml.capture(plain, texts, 1), plain)
