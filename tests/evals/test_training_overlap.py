"""`compare` refuses texts that a dictionary was trained on."""

import pytest

import tiny
import tokmix_lens as tml

pytestmark = pytest.mark.filterwarnings("ignore:.*truncated")
SEEN, UNSEEN = tiny.corpus(40), tiny.unseen(40)
DATA = {
    "memory": lambda m, folder: tml.capture(m, SEEN, 1, pool="tokens")[::-1][::2],
    "cut": lambda m, folder: tml.capture(m, SEEN, 1, pool="tokens", pack="cut", max_length=12, bos=False),
    "store": lambda m, folder: tml.capture(m, SEEN, 1, pool="tokens", pack="join", to=folder, max_length=16),
    "part of a store": lambda m, folder: tml.capture(m, SEEN, 1, pool="tokens", to=folder)[1::3],
    "stream": lambda m, folder: tml.stream(m, SEEN, 1, max_length=8, memory=200 * 4 * tiny.D_MODEL),
    "batches": lambda m, folder: [tml.capture(m, SEEN[i::2], 1, pool="tokens") for i in (0, 1)],
}


def compared(dictionary, model, texts):
    return tml.compare({"mine": dictionary}, model, texts, only="reconstruction")


@pytest.mark.parametrize("form", DATA)
def test_training_texts_are_refused_however_they_were_read(plain, form, tmp_path):
    conca = tml.load(tiny.trained(DATA[form](plain, tmp_path / "rows")).save(tmp_path / "conca"))
    with pytest.raises(ValueError, match="'mine' was trained on 40 of these 40 texts"):
        compared(conca, plain, SEEN)
    with pytest.raises(ValueError, match=r"trained on 1 of these 41 texts \(numbers 3\)"):
        compared(conca, plain, [*UNSEEN[:3], SEEN[5], *UNSEEN[3:]])
    assert not compared(conca, plain, UNSEEN).empty


def test_an_sae_knows_its_texts_and_a_shared_opening_or_short_text_is_no_overlap(plain, tmp_path):
    notice = "This text is shared under the terms that are given at the top of each page. "
    rows = tml.capture(plain, ["Yes.", *(notice + text for text in SEEN)], 1, pool="tokens")
    sae = tml.train_sae(rows, width=32, steps=2, batch_size=64, k=4, progress=False)
    sae = tml.load(sae.save(tmp_path))
    with pytest.raises(ValueError, match="trained on 40 of"):
        compared(sae, plain, [notice + text for text in SEEN])
    assert not compared(sae, plain, ["Yes.", *(notice + text for text in UNSEEN)]).empty
