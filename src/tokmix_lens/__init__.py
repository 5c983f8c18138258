"""Find a concept as a few readable tokens, and steer a language model with it.

Names are imported on first use, so importing the package loads no model library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokmix_lens.activations.rows import Activations as Activations
    from tokmix_lens.conca.config import ConCAConfig as ConCAConfig
    from tokmix_lens.conca.module import ConCA as ConCA
    from tokmix_lens.conca.trainer import train_conca as train_conca
    from tokmix_lens.core.unembedding import Unembedding as Unembedding
    from tokmix_lens.data.examples import sentiment_examples as sentiment_examples
    from tokmix_lens.data.labelled import read_labelled as read_labelled
    from tokmix_lens.hooks.attach import active_hooks as active_hooks
    from tokmix_lens.hooks.attach import attach as attach
    from tokmix_lens.hooks.attach import clear_hooks as clear_hooks
    from tokmix_lens.hooks.attach import hooked as hooked
    from tokmix_lens.hooks.capture import capture as capture
    from tokmix_lens.hooks.capture import stream as stream
    from tokmix_lens.hooks.head import unembedding as unembedding
    from tokmix_lens.hooks.hook import Hook as Hook
    from tokmix_lens.hooks.pretrained import load_model as load_model
    from tokmix_lens.hooks.record import record as record
    from tokmix_lens.hooks.run import generate as generate
    from tokmix_lens.hooks.run import logits as logits
    from tokmix_lens.hooks.tokens import tokenize as tokenize
    from tokmix_lens.loading import load as load
    from tokmix_lens.mixture.find import find_mixture as find_mixture
    from tokmix_lens.mixture.probe import TokenMixtureProbe as TokenMixtureProbe
    from tokmix_lens.steering.dictionary import Dictionary as Dictionary
    from tokmix_lens.steering.direction import Direction as Direction

_HOMES = {
    "Activations": "activations.rows",
    "ConCA": "conca.module",
    "ConCAConfig": "conca.config",
    "Dictionary": "steering.dictionary",
    "Direction": "steering.direction",
    "Hook": "hooks.hook",
    "TokenMixtureProbe": "mixture.probe",
    "Unembedding": "core.unembedding",
    "active_hooks": "hooks.attach",
    "attach": "hooks.attach",
    "capture": "hooks.capture",
    "clear_hooks": "hooks.attach",
    "find_mixture": "mixture.find",
    "generate": "hooks.run",
    "hooked": "hooks.attach",
    "load": "loading",
    "load_model": "hooks.pretrained",
    "logits": "hooks.run",
    "read_labelled": "data.labelled",
    "record": "hooks.record",
    "sentiment_examples": "data.examples",
    "stream": "hooks.capture",
    "tokenize": "hooks.tokens",
    "train_conca": "conca.trainer",
    "unembedding": "hooks.head",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("tokmix-lens")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
