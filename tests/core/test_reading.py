import json
import pickle
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

import tiny
import tokmix_lens as tml
from tokmix_lens.core.origin import Origin
from tokmix_lens.core.reading import Reading


def test_an_origin_keeps_its_reading_and_saves_it_as_before(plain):
    origin = tml.capture(plain, "The film was long.", 1, pool="mean", bos=np.False_, max_length=40).origin
    assert origin.reading == Reading(pool="mean", bos=False, max_length=40, pack="split")
    saved = json.loads(json.dumps(origin.to_json()))
    wanted = {"bos": False, "max_length": 40, "pool": "mean", "pack": "split", "chat": False}
    assert saved["tokenisation"] == wanted
    assert "reading" not in saved
    assert Origin.from_json(saved) == origin
    with pytest.raises(FrozenInstanceError):
        origin.reading.bos = True


@pytest.mark.parametrize("saved", [{}, {"bos": 0}, {"input": "text", "bos": False, "pool": "last"}])
def test_a_reading_that_is_known_in_part_gains_and_loses_nothing(saved):
    reading = Reading.from_json(saved)
    assert reading.to_json() == saved
    assert reading.bos == saved.get("bos", True)


def test_an_origin_that_an_earlier_release_pickled_has_its_reading(plain):
    origin = tml.capture(plain, tiny.TEXTS, 1, bos=False).origin
    fields = {name: value for name, value in vars(origin).items() if name != "reading"}
    del fields["weight_fingerprint"]
    earlier = object.__new__(Origin)
    vars(earlier).update(fields, tokenisation=origin.tokenisation)
    opened = pickle.loads(pickle.dumps(earlier))
    assert opened == origin
    assert opened.weight_fingerprint == {}
    assert pickle.loads(pickle.dumps(origin)) == origin
