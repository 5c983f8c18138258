import re
from pathlib import Path

import tiny
import tokmix_lens as tml

PAGE = Path(__file__).parents[2] / "docs" / "dictionaries.md"


def test_the_manuals_subclass_gets_every_verb(plain):
    example = re.search(r"import torch\n\nclass Neurons.*?(?=\nwith )", PAGE.read_text("utf-8"), re.DOTALL)[0]
    exec(example, names := {"tml": tml})
    rows = tiny.token_rows()
    neurons = names["Neurons"](rows)

    def stream(*hooks):
        return tml.capture(plain, tiny.TEXTS, 1, hooks=hooks).tensor

    tiny.assert_close(stream(neurons.splice()), stream())
    assert stream(neurons.clamp(3), neurons.ablate(4))[:, 3:5].round().tolist() == [[10, 0]] * 3
    tiny.assert_close(stream(neurons.steer(3, 2, units="raw"))[:, 3], stream()[:, 3] + 2)
    with neurons.record(plain, 3, include_first=True) as seen:
        tml.logits(plain, tiny.TEXTS[1])
    assert seen.rows.position[0] == 0
    assert neurons.evaluate(rows)["mse"] == 0
    assert len(neurons.top_contexts(rows, plain, 3, k=2)) == 2
    assert "Neurons" in neurons._repr_html_()
