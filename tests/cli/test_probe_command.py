import json

import numpy as np
import pytest

import tiny
from tokmix_lens.cli import main


def test_the_command_says_first_that_random_labels_give_noise(examples, tmp_path, capsys):
    examples.assign(label=np.random.default_rng(0).permutation(examples.label)).to_csv(
        tmp_path / "noise.csv", index=False
    )
    with pytest.raises(SystemExit) as stop:
        main(
            [
                "probe",
                str(tmp_path / "noise.csv"),
                "--model",
                tiny.checkpoint("gpt2"),
                "--out",
                str(tmp_path / "out"),
            ]
        )
    printed = capsys.readouterr().out
    assert stop.value.code == 0
    assert printed.startswith("Not shown to beat chance")
    assert printed.count(" balanced ") == 4
    assert json.loads((tmp_path / "out" / "results.json").read_text())["beats_chance"] is False
