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
