import pytest

import tokmix_lens as tml


@pytest.mark.filterwarnings("ignore:Not shown to beat chance")
def test_its_activations_can_be_kept_on_disk(plain, examples, tmp_path):
    data, options = examples[:60], {"k": 2, "sites": [1], "pool": "mean", "bos": False}
    probe = tml.find_mixture(plain, data.text, data.label, to=tmp_path, **options)
    assert probe.report_.equals(tml.find_mixture(plain, data.text, data.label, **options).report_)
    kept = tml.load(tmp_path / "site-1")
    assert (len(kept), kept.tokenisation["pool"], kept.tokenisation["bos"]) == (60, "mean", False)


def test_one_site_is_asked_for_as_a_list(plain, examples):
    with pytest.raises(TypeError, match=r"sites=\[1\]"):
        tml.find_mixture(plain, examples.text, examples.label, site=1)
