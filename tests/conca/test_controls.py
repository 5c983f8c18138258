import pytest
import torch

import tiny
import tokmix_lens as tml
from tiny import TEXTS, assert_close

SPREADS = torch.tensor([9.0, 3, 1, 1, 1, 0.5])
ROWS = torch.randn(5000, 6, generator=torch.Generator().manual_seed(0)) * SPREADS + 40


def test_each_control_is_what_its_name_says():
    made = tml.controls(ROWS, 2048)
    for name in ("neurons", "pca"):
        assert_close(made[name](ROWS), ROWS, 1e-3)
        assert made[name].encode(ROWS).square().mean() == pytest.approx(1, abs=0.02)
    assert_close(
        torch.corrcoef(torch.cat([ROWS, made["neurons"].encode(ROWS)], dim=1).T).diagonal(6), torch.ones(6)
    )
    assert_close(torch.corrcoef(made["pca"].encode(ROWS).T), torch.eye(6), 0.02)
    assert made["pca"].decoder.abs().argmax(dim=1)[[0, 1, 5]].tolist() == [0, 1, 5]
    plain, drawn = (made[name].encoder.std(dim=0) for name in ("untrained", "untrained-covariance"))
    assert plain.max() / plain.min() < 1.1
    assert drawn[0] > 1.5 * drawn[1] > 3 * drawn[2]
    assert made["untrained-covariance"].evaluate(ROWS)["fvu"] < 0.05
    assert not torch.equal(tml.controls(ROWS, 2048, seed=1)["untrained"].encoder, made["untrained"].encoder)


def test_controls_have_the_verbs(model):
    for control in tml.controls(tiny.token_rows(), 128).values():
        after = tml.capture(model, TEXTS, 1, pool="tokens", hooks=[control.clamp([1, 4])])
        assert_close(control.encode(after, [1, 4]), control.level("on")[[1, 4]].expand(len(after), -1), 1e-3)
