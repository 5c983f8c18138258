import pytest
import torch
from torch.nn.functional import linear

from tiny import assert_close
from tokmix_lens.core.kernels import OneDnnLinear, multiplies_bfloat16

needs_avx512 = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")


@needs_avx512
@torch.no_grad()
def test_onednn_gives_the_plain_products_for_every_layout():
    generator = torch.Generator().manual_seed(0)
    x, wide, bias = (torch.randn(shape, generator=generator) for shape in ((2, 20, 256), (256, 900), (600,)))
    calls = [
        lambda: linear(x, wide[:, :300].T.contiguous()),
        lambda: linear(x.transpose(0, 1), wide[:, :300].T, bias[::2]),
        lambda: torch.addmm(bias[:300], x[0], wide[:, :300].contiguous()),
        lambda: torch.addmm(torch.ones(20, 900), x[0], wide),
        lambda: torch.addmm(bias[:300], x[0], wide[:, :300], alpha=2),
        lambda: linear(x.double(), wide.T.double()),
    ]
    with torch.profiler.profile() as profile, OneDnnLinear():
        found = [call() for call in calls]
    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == 3
    for result, call in zip(found, calls, strict=True):
        assert_close(result, call())


@pytest.mark.parametrize(("capability", "wanted"), [((7, 0), False), ((7, 5), False), ((8, 0), True)])
def test_only_a_gpu_of_compute_capability_8_gets_bfloat16_products(capability, wanted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert multiplies_bfloat16(torch.device("cuda")) is wanted
    assert not multiplies_bfloat16(torch.device("cpu"))
