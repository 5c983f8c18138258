import numpy as np
import pytest
import torch

import tiny
import tokmix_lens as tml


def test_input_past_a_limit_is_refused_with_the_figure(plain, tmp_path):
    with pytest.raises(ValueError, match="10,000,001, and the limit is 10,000,000"):
        tml.capture(plain, ["a" * 10_000_001], 0)
    with pytest.raises(ValueError, match="classes is 1,001"):
        tml.TokenMixtureProbe(torch.eye(4)).fit(torch.randn(3003, 4), np.arange(3003) % 1001)
    with pytest.raises(ValueError, match="limit is 16,777,216"):
        tml.ConCAConfig(width=2**25)
    with (tiny.direction(plain).save(tmp_path / "joy") / "tokmix.json").open("ab") as file:
        file.truncate(2**28)
    with pytest.raises(ValueError, match="268,435,456, and the limit"):
        tml.load(tmp_path / "joy")


def test_a_dictionary_that_cannot_fit_is_refused_before_it_is_made():
    rows = torch.randn(64, 2**14)
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB"):
        tml.train_conca(rows, tml.ConCAConfig(width=2**24), device="cpu")
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB"):
        tml.train_sae(rows, width=2**24, site=0, device="cpu")
