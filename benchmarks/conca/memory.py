"""Peak memory of capturing a store and of training on it for an epoch, at two sizes a factor of ten apart."""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import transformers

import tokmix_lens as tml


def capture(folder, n):
    """The embedding of a random model is as wide as Pythia-70m's stream, and costs no time."""
    config = transformers.GPT2Config(
        n_embd=512, n_layer=1, n_head=8, vocab_size=1000, bos_token_id=0, eos_token_id=0
    )
    random = np.random.default_rng(0)
    texts = (random.integers(1000, size=200).tolist() for _ in range(n))
    model = transformers.GPT2LMHeadModel(config)
    tml.capture(model, texts, "embed", pool="tokens", to=folder, max_tokens=n, progress=False)


def train(folder, n):
    tml.train_conca(
        tml.load(folder), tml.ConCAConfig(width=512, steps=n // 4096), device="cpu", progress=False
    )


def measured(job, *args):
    start = time.perf_counter()
    job(*args)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6 * 1.024, time.perf_counter() - start


if __name__ == "__main__":
    for n in (400_000, 4_000_000):
        with tempfile.TemporaryDirectory() as folder:
            for job in (capture, train):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    peak, seconds = process.submit(measured, job, folder, n).result()
                print(f"{job.__name__}, {n:,} rows: {peak:.2f} GB, {seconds:.0f} s", flush=True)
