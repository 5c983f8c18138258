"""Every fit and measure sets our attached hooks aside, and leaves them on."""

import pandas as pd
import pytest

import tiny
import tokmix_lens as tml
from tiny import TEXTS

DATA = tml.sentiment_examples()[:60]
FEW = {"max_new_tokens": 3}
MEASURES = {
    "find_mixture": lambda m, d: tml.find_mixture(m, DATA.text, DATA.label, k=2, sites=[1]).sites_,
    "sweep": lambda m, d: tml.sweep(
        m, DATA.text, DATA.label, [2], sites=[1], baselines=False, controls=False
    ),
    "kl": lambda m, d: tml.kl(m, d.steer(4), TEXTS),
    "calibrate": lambda m, d: tml.calibrate(m, d, 0.01, texts=TEXTS),
    "sweep_strengths": lambda m, d: tml.sweep_strengths(m, d, TEXTS, [0, 4], **FEW),
    "evaluate_steering": lambda m, d: tml.evaluate_steering(
        m, d, TEXTS, lambda texts: list(map(len, texts)), alphas=[4], signs=[1], neutral=TEXTS, **FEW
    ),
    "activation_patching": lambda m, d: tml.activation_patching(
        m, [[0, 5, 6]], [[0, 7, 6]], (8, 9), sites=[1]
    ),
    "token_scores": lambda m, d: d.token_scores(m, TEXTS),
    "show_scores": lambda m, d: tml.show_scores(m, tiny.conca(), TEXTS, 3)._repr_html_(),
    "stream": lambda m, d: next(iter(tml.stream(m, TEXTS, 1))).tensor.tolist(),
    "fidelity": lambda m, d: tml.evals.fidelity(tiny.conca(), m, TEXTS),
    "capture_pairs": lambda m, d: tml.evals.capture_pairs(m, tml.read_pairs()[:8], site=1)[
        0
    ].source.tensor.tolist(),
    "compare": lambda m, d: tml.compare({"a": tiny.conca()}, m, tiny.unseen(), only="reconstruction"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MEASURES)
def test_attached_hooks_change_no_figure(plain, name):
    direction, clean = tiny.direction(plain), tiny.log_probs(plain)
    wanted = MEASURES[name](plain, direction)
    plain.add_hook(direction.steer(30))
    with tml.hooked(plain, tiny.direction(plain, 0, seed=1).steer(30, positions="last")):
        found = MEASURES[name](plain, direction)
    assert found.equals(wanted) if isinstance(found, pd.DataFrame) else found == wanted
    tiny.assert_differs(tiny.log_probs(plain), clean)
