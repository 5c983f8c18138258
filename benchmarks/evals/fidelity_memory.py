"""Peak memory of fidelity over 10,000 positions with a 150,000-token vocabulary, beyond the model's own."""

import resource
import time

import psutil
import torch
import transformers

import tokmix_lens as tml

torch.manual_seed(0)
config = transformers.Qwen2Config(
    vocab_size=150_000,
    hidden_size=512,
    intermediate_size=1024,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=8,
)
model, texts = transformers.Qwen2ForCausalLM(config), torch.randint(150_000, (10, 1024)).tolist()
before, start = psutil.Process().memory_info().rss, time.perf_counter()
dictionary = tml.controls(tml.capture(model, texts[:2], 0, pool="tokens"))["untrained"]
table = tml.evals.fidelity(dictionary, model, texts, max_tokens=None, detail=True)
peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(f"{table.weight[table.metric == 'kl'].sum():.0f} positions", end=", ")
print(f"{(peak - before) / 1e9:.2f} GB beyond the model, {time.perf_counter() - start:.0f} s")
