"""Training a vector through a model with gradient checkpointing."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tiny
import tokmix_lens as tml

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
IDS = torch.arange(10, 26).view(2, 8)
MASKS = torch.ones_like(IDS), (torch.arange(8) < torch.tensor([[4], [6]])).long()


def checkpoint_whole_calls(model, monkeypatch):
    """Do as transformers 5.9 does, whatever is installed: a block's hooks are inside its checkpoint."""
    kind = type(model.model.layers[0])

    def call(self, *args, **kwargs):
        run = partial(torch.nn.Module.__call__, self, **kwargs)
        checkpointed = self.gradient_checkpointing and self.training
        return self._gradient_checkpointing_func(run, *args) if checkpointed else run(*args)

    if kind.__call__ is torch.nn.Module.__call__:
        monkeypatch.setattr(kind, "forward", kind.forward.__wrapped__)
        monkeypatch.setattr(kind, "__call__", call)


def gradient_and_rows(model, site):
    way, calls = tiny.direction(model, site).requires_grad_(), []
    network = getattr(model, "original_model", model)
    network.train().model.layers[1].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    with tml.record(model, 1) as seen:
        calls.clear()
        with tml.hooked(model, way.steer(8, positions="last")):
            losses = [network(IDS, attention_mask=m, use_cache=False).logits.square().mean() for m in MASKS]
        (losses[0] - 0.5 * losses[1]).backward()
    return way.vector.grad, len(seen.activations), len(calls)


@pytest.mark.parametrize(("reentrant", "site"), [(False, 1), (True, 1), (False, "embed")])
@pytest.mark.parametrize("host", ["transformers", "bridge"])
@pytest.mark.parametrize("whole_calls", [False, True])
def test_gradients_and_recordings_equal_those_without_it(host, reentrant, site, whole_calls, monkeypatch):
    wanted, n_rows, n_calls = gradient_and_rows(tiny.build(host, "llama"), site)
    if whole_calls:
        checkpoint_whole_calls(tiny.build("transformers", "llama"), monkeypatch)
    model = tiny.build(host, "llama")
    getattr(model, "original_model", model).gradient_checkpointing_enable({"use_reentrant": reentrant})
    found = gradient_and_rows(model, site)
    torch.testing.assert_close(found[0], wanted)
    assert found[1:] == (n_rows, 2 * n_calls)  # The block is still computed twice, and so saves memory.


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_whole_model_is_refused(plain, reentrant):
    embedded = plain.get_input_embeddings()(IDS)
    with tml.hooked(plain, tiny.direction(plain).steer()), pytest.raises(ValueError, match="checkpointed"):
        checkpoint(lambda x: plain(inputs_embeds=x).logits, embedded, use_reentrant=reentrant)
