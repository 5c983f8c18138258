"""Load a pretrained model by name."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tokmix_lens.core.checks import check_choice
from tokmix_lens.core.torchrun import default_device
from tokmix_lens.models.attach import attach
from tokmix_lens.models.threads import Lock

_BOOTING = Lock()


def load_model(
    name: str,
    *,
    host: str = "transformer_lens",
    dtype: torch.dtype = torch.float32,
    device: str | torch.device | None = None,
    **kwargs: Any,
) -> Any:
    """Load and attach a model, with raw weights and in the same dtype on every host.

    Args:
        name: A Hugging Face model id or a folder.
        host: `"transformer_lens"` (a `TransformerBridge`), `"nnsight"` or `"transformers"`.
        dtype: The dtype of the weights.
        device: By default CUDA if there is one (under `torchrun`, this rank's GPU), else the CPU.
        **kwargs: Passed to the host's loader.
    """
    check_choice("host", host, ("transformer_lens", "nnsight", "transformers"))
    if os.path.isdir(name):  # So that it can never pass for a Hub id, whatever the working directory becomes.
        name = os.path.abspath(name)
    if device is None and "device_map" not in kwargs:
        device = str(default_device())
    if host == "transformer_lens":
        from transformer_lens.model_bridge import TransformerBridge

        with _without_installing():
            bridge = TransformerBridge.boot_transformers(str(name), dtype=dtype, device=device, **kwargs)
        return attach(bridge)
    if host == "nnsight":
        from nnsight import TransformersModel

        placed = {} if device is None else {"device": device}
        options = {"task": "text-generation", "dispatch": True, "dtype": dtype}
        return attach(TransformersModel(str(name), **options, **placed, **kwargs))
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **kwargs)
    return attach(model if device is None else model.to(device))


@contextmanager
def _without_installing() -> Iterator[None]:
    """Stop TransformerLens from running `pip install torchvision`, which can replace torch.

    It does so when a multimodal model's processor fails to load, and has no option against it. When the
    command fails it goes on without the processor, which text does not need.
    """
    with _BOOTING:
        check_call = subprocess.check_call

        def guarded(args: Any, *more: Any, **options: Any) -> int:
            if isinstance(args, list | tuple) and "pip" in args and "install" in args:
                raise PermissionError("load_model installs no packages.")
            return check_call(args, *more, **options)

        subprocess.check_call = guarded
        try:
            yield
        finally:
            subprocess.check_call = check_call
