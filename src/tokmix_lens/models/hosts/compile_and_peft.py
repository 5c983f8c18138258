"""See through `torch.compile` and PEFT, to the model and to the weights that are in force."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

# With these, PEFT's own forward gives the layers something that they can't work without.
_ROUTED = ("POLY", "XLORA")
_SETTINGS = (bool, int, float, str, list, tuple, set, dict)


def class_names(model: Any) -> set[str]:
    """By name, so that recognising one library's model does not import the others."""
    return {cls.__name__ for cls in type(model).__mro__}


def unwrap(model: Any) -> Any:
    """The model within. Its hooks fire when a wrapper is called, and wrappers pass `add_hook` on to it."""
    names = class_names(model)
    if "OptimizedModule" in names:
        return unwrap(model._orig_mod)
    if names & {"PeftModel", "PeftMixedModel"}:
        for name in model.active_adapters:
            _check_adapter(name, model.peft_config[name])
        return unwrap(model.base_model.model)
    return model


def _check_adapter(name: str, config: Any) -> None:
    kind = config.peft_type.value
    if config.is_prompt_learning:
        raise ValueError(
            f"The adapter {name!r} ({kind}) puts virtual tokens before each text, so the model's positions "
            "are not the text's. Adapters that change weights, such as LoRA, work. For the model without "
            "this one, pass model.get_base_model()."
        )
    if kind in _ROUTED or getattr(config, "alora_invocation_tokens", None):
        raise ValueError(
            f"The adapter {name!r} ({kind}) chooses its weights anew for each input, so there is no one "
            "model to measure. Adapters with fixed weights, such as a plain LoRA, work."
        )


def is_adapted(layer: nn.Module) -> bool:
    """Whether PEFT has taken this layer's place, so that its `weight` is not all that it applies."""
    return type(layer).__module__.startswith("peft.")


def adapter_settings(network: nn.Module) -> str:
    """Which adapters are active, disabled or merged, and their scales. No weight shows these."""
    layers = (vars(module).copy() for module in network.modules() if is_adapted(module))
    return repr([value for layer in layers for key, value in layer.items() if _is_setting(key, value)])


def _is_setting(key: str, value: Any) -> bool:
    return type(value) in _SETTINGS and key not in ("training", "_modules", "_parameters", "_buffers")


def response(layer: Any, inputs: Float[Tensor, "n d_in"]) -> Float[Tensor, "n d_out"]:
    """What a linear layer's weights make of `inputs`, read off its outputs. Dropout must be off."""
    large = 256.0 if inputs.dtype == torch.float16 else 65536.0  # So that a bias rounds nothing away.
    outputs = layer.forward(torch.cat([inputs * large, torch.zeros_like(inputs[:1])])[None])[0]
    return outputs[:-1].sub_(outputs[-1]).div_(large)
