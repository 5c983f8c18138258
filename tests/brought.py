"""Tiny models as users also bring them: compiled, with adapters, or shared between threads."""

import logging
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import peft
import torch

import tiny


def fresh_compiler():
    torch.compiler.reset()
    logging.getLogger("torch.__trace").handlers.clear()  # With pytest's handlers on it, compiling is slow.


def compiled(model, how="wrapper", **options):
    """What to call in the model's place. It has run once, so its compiled code is cached."""
    fresh_compiler()
    options = {"backend": "eager"} | options
    if how == "wrapper":
        model = torch.compile(model, **options)
    elif how == "in place":
        model.compile(**options)
    elif how == "forward":
        model.forward = torch.compile(model.forward, **options)
    else:
        for block in model.transformer.h:
            block.compile(**options)
    tiny.own_logits(model, torch.tensor([[0, 40, 41, 42]]))
    return model


def lora(model, where="all-linear", size=0.05, **options):
    """The model with a LoRA whose second factor has entries of about this size."""
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules=where, **options)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            weight.data.normal_(std=size)
    return model.eval()


def together(jobs, rounds=3):
    """Each job's results, from threads that take turns very often."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(lambda job: [job() for _ in range(rounds)], jobs))
    finally:
        sys.setswitchinterval(before)


def in_thread(job):
    """A job's result from a new thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result()
