import os
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import settings

import tiny
import tokmix_lens as tml
import tokmix_lens.mixture.probe  # beartype can't decorate it once nnsight has been imported.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def threads(request):
    """Tiny models run faster on one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(before if request.node.get_closest_marker("pretrained") else 1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=tiny.HOSTS)
def host(request):
    return request.param


@pytest.fixture
def model(host):
    """A tiny GPT-2 on each host. Learned positions show mistakes in padding that rotary ones hide."""
    return tiny.build(host)


@pytest.fixture
def plain():
    return tiny.build("transformers")


@pytest.fixture(scope="session")
def examples():
    return tml.sentiment_examples()


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("TOKMIX_DATA"):
        pytest.skip("TOKMIX_DATA is not set")
    return Path(os.environ["TOKMIX_DATA"])
