import pytest
import torch

import tiny
import tokmix_lens as tml


def test_kl_is_the_plain_formula(model):
    hook, total, count = tiny.direction(model).steer(6), 0, 0
    for text in tiny.TEXTS:
        ids = tml.tokenize(model, [text]).ids
        clean = tiny.own_logits(model, ids)[0, 1:].log_softmax(dim=1)
        with tml.hooked(model, hook):
            moved = tiny.own_logits(model, ids)[0, 1:].log_softmax(dim=1)
        total, count = total + (clean.exp() * (clean - moved)).sum().item(), count + len(clean)
    assert tml.kl(model, hook, tiny.TEXTS) == pytest.approx(total / count, rel=1e-3)
    assert tml.kl(model, [], tiny.TEXTS) == 0


def plain_kl(model, ids, hooks, scored):
    """The KL after each `scored` token of one row."""
    ids = torch.tensor([ids])
    clean = tiny.own_logits(model, ids)[0, scored].log_softmax(dim=1)
    with tml.hooked(model, hooks):
        moved = tiny.own_logits(model, ids)[0, scored].log_softmax(dim=1)
    return (clean.exp() * (clean - moved)).sum(dim=1)


def test_kl_is_over_the_tokens_that_a_hook_acts_on(model):
    direction, rows = tiny.direction(model), [tml.tokenize(model, t).ids[0].tolist() for t in tiny.TEXTS]
    for positions, same_tokens, scored in [
        ("generated", direction.steer(6, include_first=False), slice(1, None)),
        ("last", direction.steer(6, positions="last"), slice(-1, None)),
        (0, direction.steer(6, positions=0), slice(1, None)),
    ]:
        wanted = torch.cat([plain_kl(model, row, same_tokens, scored) for row in rows]).mean().item()
        found = tml.kl(model, direction.steer(6, positions=positions), tiny.TEXTS)
        assert found == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("positions", ["all", "generated"])
def test_a_chats_kl_is_on_its_reply(model, positions):
    direction, found = tiny.direction(model), []
    written = tml.generate(model, tiny.TEXTS, chat=True, max_new_tokens=24)
    for text, reply in zip(tiny.TEXTS, written, strict=True):
        prompt = tml.tokenize(model, text, chat=True).ids[0].tolist()
        ids = prompt + tiny.tokenizer().encode(reply)
        steered = torch.arange(len(ids)) >= (0 if positions == "all" else len(prompt) - 1)
        hook = direction.steer(6, positions=steered)
        found.append(plain_kl(model, ids, hook, slice(len(prompt) - 1, None)))
    hook, wanted = direction.steer(6, positions=positions), torch.cat(found).mean().item()
    assert tml.kl(model, hook, tiny.TEXTS, chat=True) == pytest.approx(wanted, rel=1e-3)
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        for text, reply in zip(tiny.TEXTS, written, strict=True)
    ]
    assert tml.kl(model, hook, chats) == pytest.approx(wanted, rel=1e-3)
    assert tml.kl(model, hook, tiny.TEXTS) != pytest.approx(wanted, rel=0.01)


def test_a_cell_that_calibrates_and_adds_its_hook_can_be_run_again(model):
    direction, alphas = tiny.direction(model), []
    for _ in range(2):
        alphas.append(tml.calibrate(model, direction, 0.05, texts=tiny.TEXTS, positions="generated"))
        hook = direction.steer(alphas[-1], positions="generated")
        model.add_hook(hook)
        assert tml.kl(model, hook, tiny.TEXTS) == pytest.approx(0.05, rel=0.011)
    assert alphas[0] == alphas[1]
    assert len(tml.active_hooks(model)) == 1
    other = tiny.direction(model, 0, seed=1).steer(20)
    assert tml.calibrate(model, direction, 0.05, texts=tiny.TEXTS, hooks=[other]) != pytest.approx(
        tml.calibrate(model, direction, 0.05, texts=tiny.TEXTS), rel=0.01
    )


@pytest.mark.parametrize(("budget", "sign"), [(0.001, 1), (0.1, -1)])
def test_a_strength_meets_its_budget(plain, budget, sign):
    for directions in ([tiny.direction(plain)], [tiny.direction(plain, site) for site in (0, 1)]):
        alpha = tml.calibrate(plain, directions, budget, sign=sign, texts=tiny.TEXTS)
        assert alpha * sign > 0
        assert tml.kl(plain, [d.steer(alpha) for d in directions], tiny.TEXTS) == pytest.approx(
            budget, rel=0.011
        )
    with pytest.raises(ValueError, match="No strength gives"):
        tml.calibrate(plain, directions, 1000, texts=tiny.TEXTS)


def test_several_sites_at_once(model):
    direction, before = tiny.direction(model), tiny.log_probs(model)
    apart = [tml.Direction(direction.vector, site, model=model).steer(3) for site in (0, 1, 2)]
    wanted = tiny.log_probs(model, hooks=apart)
    model.add_hook(direction.steer_at([0, 1, -1], 9))
    handle = model.add_hook(direction.steer_at([0, 1, -1], 3))  # A cell that is run again.
    tiny.assert_close(tiny.log_probs(model), wanted)
    handle.remove()
    assert torch.equal(tiny.log_probs(model), before)
    with pytest.raises(ValueError, match="another model"):
        tml.logits(tiny.build("transformers", seed=1), "a", hooks=direction.steer_at([0], 3))


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_sweep_of_strengths_equals_a_loop(model, temperature):
    direction, options = tiny.direction(model), {"temperature": temperature, "max_new_tokens": 5}
    table = tml.sweep_strengths(model, direction, tiny.TEXTS, [-9, 0, 9], batch_tokens=60, **options)
    for alpha, rows in table.groupby("alpha"):
        assert rows.continuation.tolist() == tml.generate(
            model, tiny.TEXTS, hooks=[direction.steer(alpha)], **options
        )
    assert table.continuation.nunique() > 3
