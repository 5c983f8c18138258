import numpy as np
import pytest
import torch

import tiny
import tokmix_lens as tml

CLEAN = [[0, 40, 41, 42, 43, 44], [0, 50, 51, 52, 53, 54]]
CORRUPTED = [[0, 40, 61, 42, 63, 44], [0, 50, 51, 72, 53, 54]]
ANSWERS = [(100, 200), (300, 400)]


def difference(model, rows, hooks=(), answers=ANSWERS):
    logits = tml.logits(model, rows, hooks=hooks).gather(1, torch.tensor(answers))
    return (logits[:, 0] - logits[:, 1]).mean().item()


def by_plain_hooks(model, site, position, clean=CLEAN, corrupted=CORRUPTED, source=None, answers=ANSWERS):
    """One whole pass for one patch, with the identity as a dictionary."""
    from planted import Linear

    rows = tml.capture(model, clean, site, pool="tokens", include_first=True)
    rows = rows[(rows.rows.position == (position if source is None else source)).to_numpy()]
    hook = Linear(torch.eye(tiny.D_MODEL), site=site).patch(None, rows.tensor, positions=position)
    return difference(model, corrupted, [hook], answers)


def check_against_plain_hooks(model, sites):
    table = tml.activation_patching(model, CLEAN, CORRUPTED, ANSWERS, sites=sites, batch_tokens=30)
    wanted = np.array([by_plain_hooks(model, row.site, row.position) for row in table.itertuples()])
    assert table.patched.tolist() == pytest.approx(wanted, abs=1e-4)
    high, low = difference(model, CLEAN), difference(model, CORRUPTED)
    assert table.recovered.tolist() == pytest.approx(
        (wanted - low) / (high - low), abs=1e-4 / abs(high - low) * 2
    )
    assert table.recovered.abs().max() > 0.1


def test_the_full_stream_on_each_host(model):
    before = tml.logits(model, CLEAN)
    check_against_plain_hooks(model, ["embed", 0, 1, 2, "final"])
    assert torch.equal(tml.logits(model, CLEAN), before)


def test_given_hooks_act_once_in_every_run_and_attached_ones_in_none(model):
    from planted import Linear

    hooks = [
        tiny.direction(model, 0).steer(torch.tensor([6.0, -9.0])),
        tiny.direction(model, 1, seed=1).steer(5, positions="last"),
        tiny.direction(model, 2, seed=2).steer(torch.tensor([-7.0, 4.0]), positions="last"),
    ]
    wanted = []
    for site in (0, 1, 2):
        rows = tml.capture(model, CLEAN, site, pool="tokens", include_first=True, hooks=hooks)
        for position in (2, 5):
            source = rows[(rows.rows.position == position).to_numpy()].tensor
            patch = Linear(torch.eye(tiny.D_MODEL), site=site).patch(None, source, positions=position)
            wanted.append(difference(model, CORRUPTED, [*hooks, patch]))
    model.add_hook(tiny.direction(model, 1, seed=3).steer(20))
    options = {"sites": [0, 1, 2], "positions": [2, 5]}
    found = tml.activation_patching(model, CLEAN, CORRUPTED, ANSWERS, hooks=hooks, **options).patched
    assert found.tolist() == pytest.approx(wanted, abs=1e-4)
    without = tml.activation_patching(model, CLEAN, CORRUPTED, ANSWERS, **options).patched
    assert (found - without).abs().max() > 0.01


@pytest.mark.parametrize("architecture", ["gpt_neox", "llama", "gemma2", "gpt_oss", "opt", "bloom"])
@pytest.mark.parametrize("host", ["transformers", "bridge"])
def test_other_architectures(host, architecture):
    check_against_plain_hooks(tiny.build(host, architecture), [1])


@pytest.mark.parametrize("host", tiny.LENS_HOSTS)
def test_it_equals_transformer_lens(host):
    from transformer_lens import patching

    model, answers = tiny.build(host).eval(), torch.tensor(ANSWERS)
    _, cache = model.run_with_cache(torch.tensor(CLEAN))
    wanted = patching.get_act_patch_resid_pre(
        model, torch.tensor(CORRUPTED), cache, lambda logits: -logits[:, -1].gather(1, answers).diff().mean()
    )
    table = tml.activation_patching(model, CLEAN, CORRUPTED, ANSWERS, sites=["embed", 0, 1])
    tiny.assert_close(torch.tensor(table.patched.to_numpy()).float().view(3, 6), wanted.detach())


def test_blocks_below_the_site_run_only_once(plain):
    calls = []
    plain.transformer.h[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    tml.activation_patching(plain, CLEAN, CORRUPTED, ANSWERS, sites=[0, 1], batch_tokens=12)
    assert len(calls) == 3  # The clean run, the corrupted one, and a look at the blocks' outputs.


def test_a_direction_and_codes_match_their_hooks(model):
    direction, conca = tiny.direction(model), tiny.conca()
    source = tml.capture(model, CLEAN, 1, pool="tokens")
    for options, hook in (
        ({"along": direction}, lambda p: direction.patch(source, positions=p)),
        ({"along": conca, "codes": [3, 7]}, lambda p: conca.patch([3, 7], source, positions=p)),
        ({"along": [conca]}, lambda p: conca.patch(None, source, positions=p)),
    ):
        table = tml.activation_patching(model, CLEAN, CORRUPTED, ANSWERS, positions=[2, 4, -1], **options)
        assert table.patched.tolist() == pytest.approx(
            [difference(model, CORRUPTED, [hook(p)]) for p in (-1, 2, 4)], abs=1e-4
        )
        assert table.recovered.abs().max() > 1e-3
    assert (
        tml.activation_patching(
            model, CLEAN, CORRUPTED, ANSWERS, along=direction, sites=[0, 2]
        ).site.nunique()
        == 2
    )


def test_everything_patched_recovers_everything_for_ragged_pairs(plain):
    clean, corrupted = [CLEAN[0][:4], CLEAN[1]], [CORRUPTED[0][:4], CORRUPTED[1]]
    table = tml.activation_patching(plain, clean, corrupted, ANSWERS, positions="all")
    assert table.recovered.tolist() == pytest.approx([1] * 4, abs=1e-3)
    each = tml.activation_patching(plain, clean, corrupted, ANSWERS, sites=[2])
    assert dict(zip(each.position, each.n, strict=True)) == {-6: 1, -5: 1, -4: 2, -3: 2, -2: 2, -1: 2}


@pytest.mark.parametrize(("align", "position", "source"), [("end", -2, 4), ("start", 2, 2)])
def test_unequal_pairs_need_an_alignment(plain, align, position, source):
    clean, corrupted = CLEAN[:1], [[0, 61, 62, 63, 44]]
    with pytest.raises(ValueError, match="6 clean tokens and 5 corrupted"):
        tml.activation_patching(plain, clean, corrupted, ANSWERS[0])
    table = tml.activation_patching(plain, clean, corrupted, ANSWERS[0], sites=[0], align=align).set_index(
        "position"
    )
    wanted = by_plain_hooks(plain, 0, position, clean, corrupted, source, ANSWERS[:1])
    assert table.patched[position] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("corrupted", "answers", "options", "message"),
    [
        (CLEAN, ANSWERS, {}, "nothing to recover"),
        (CORRUPTED[:1], ANSWERS, {}, "in pairs"),
        (CORRUPTED, (" zyxxy", " the"), {}, "one token"),
        (CORRUPTED, [1, 2, 3], {}, "pair"),
        (CORRUPTED, ANSWERS, {"positions": 9}, "no position 9"),
        (CORRUPTED, ANSWERS, {"codes": 1}, "for a Dictionary"),
    ],
)
def test_bad_input(plain, corrupted, answers, options, message):
    with pytest.raises(ValueError, match=message):
        tml.activation_patching(plain, CLEAN, corrupted, answers, **options)
