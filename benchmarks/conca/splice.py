"""The splice hook at the paper's width, beside encoding and then decoding."""

import torch

import tokmix_lens as tml
from benchmarks.common.timing import race

rows = torch.randn(4096, 512)
for norm in ("layer", "batch", "group"):
    config = tml.ConCAConfig(objective="surrogate", width=32768, norm=norm, steps=1, batch_size=64)
    conca = tml.train_conca(rows, config, progress=False)
    hook = conca.splice(site=0, include_first=True)
    for n in (1, 64, 2048):
        x = rows[None, :n].to(conca.decoder)
        rivals = {
            "splice": lambda hook=hook, x=x: hook(x).cpu(),
            "plain": lambda conca=conca, x=x: conca.decode(conca.encode(x)).cpu(),
        }
        seconds, results = race(rivals, rounds=9)
        torch.testing.assert_close(results["splice"], results["plain"], atol=1e-3, rtol=0)
        ratio = seconds["plain"] / seconds["splice"]
        print(f"{norm}, {n} tokens: {1e3 * seconds['splice']:.2f} ms, {ratio:.0f} times as fast")
