"""A run on data that is read in order goes on only with the same data."""

import pytest

import tiny
import tokmix_lens as tml
from planted import noise
from tiny import assert_same_weights, settings, trained
from tokmix_lens.activations import training_data

TEXTS, OTHERS = tiny.corpus(), tiny.unseen()
CHANGED = {
    "replaced": TEXTS[:24] + OTHERS[24:],
    "deleted": TEXTS[:24],
    "one text": [*TEXTS[:70], "Hm.", *TEXTS[71:]],
}


class Remote:
    """A corpus that can be read again, but not cheaply, as a streamed data set."""

    column_names = ("text",)

    def __init__(self, texts):
        self.texts = texts

    def __iter__(self):
        return ({"text": text} for text in self.texts)


def live(model, texts, **options):
    return tml.stream(model, texts, 1, memory=300 * 4 * tiny.D_MODEL, **options)


@pytest.mark.parametrize(("form", "steps"), [(list, 1), (Remote, 30), (iter, 24)])
def test_a_changed_corpus_is_refused_and_the_run_is_kept(plain, form, steps, tmp_path):
    trained(live(plain, form(TEXTS)), settings(steps=steps), to=tmp_path)
    longer = settings(steps=steps + 1)
    for texts in CHANGED.values():
        with pytest.raises(ValueError, match="other data"):
            trained(live(plain, form(texts)), longer, to=tmp_path)
    with pytest.raises(ValueError, match="max_tokens=None, not 1000"):
        trained(live(plain, form(TEXTS), max_tokens=1000), longer, to=tmp_path)
    resumed = trained(live(plain, form(TEXTS)), longer, to=tmp_path)
    assert_same_weights(resumed, trained(live(plain, form(TEXTS)), longer))


def test_changed_batches_of_the_users_own_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(training_data, "rows_that_fit", lambda width, memory: 200)
    batches = list(noise(1000, 8).split(100))
    trained(batches, settings(steps=6), to=tmp_path)
    for changed in (batches[:2], batches[:2] + list(noise(800, 8, seed=1).split(100))):
        with pytest.raises(ValueError, match="other data"):
            trained(changed, settings(steps=9), to=tmp_path)
    rounded = [batch + 1e-4 * noise(100, 8, seed=2) for batch in batches]
    assert trained(rounded, settings(steps=9), to=tmp_path).finished
