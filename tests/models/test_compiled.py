"""Hooks on models that `torch.compile` has already run."""

import pytest
import torch
import transformers

import tiny
import tokmix_lens as tml
from brought import compiled, fresh_compiler
from tiny import TEXTS, assert_close, assert_differs, own_logits

IDS = torch.tensor([[0, 40, 41, 42]])
WAYS = [("transformers", how) for how in ("wrapper", "in place", "forward", "blocks")]
WAYS += [(host, "forward") for host in tiny.LENS_HOSTS if "-" not in host]


def small(host="transformers", architecture="gpt2"):
    """With one block, since each takes a while to compile."""
    return tiny.build(host, architecture, changes=(("num_hidden_layers", 1),))


@pytest.fixture
def plain():
    return small()


@pytest.mark.parametrize(("host", "how"), WAYS)
def test_a_hook_acts_on_compiled_code_and_removing_it_restores(host, how):
    inner, twin = small(host), small(host)
    tml.capture(inner, IDS, ["embed", 0])  # Measured already, so that adding a hook makes no pass.
    model = compiled(inner, how)
    before = own_logits(model, IDS)
    for site, positions in ((0, "all"), ("embed", "last")):
        hook = tiny.direction(twin, site).steer(8, positions=positions)
        with model.add_hook(hook), tml.hooked(twin, hook):
            assert_close(own_logits(model, IDS), own_logits(twin, IDS))
            assert_differs(own_logits(model, IDS), before)
        assert_close(own_logits(model, IDS), before)
    with tml.record(model, 0, pool="last") as seen:
        own_logits(model, IDS)
    assert_close(seen.activations.tensor, tml.capture(twin, IDS, 0).tensor)
    assert_close(tml.capture(model, TEXTS, 0).tensor, tml.capture(twin, TEXTS, 0).tensor)
    assert_close(tml.logits(model, TEXTS), tml.logits(twin, TEXTS))


def test_compiled_code_runs_again_once_the_hook_is_gone(plain):
    runs = []

    def backend(graph, inputs):
        return lambda *args: (runs.append(1), graph(*args))[1]

    model = compiled(plain, backend=backend)
    with tml.hooked(model, tiny.direction(model, 0).steer(8)):
        own_logits(model, IDS)
    runs.clear()
    own_logits(model, IDS)
    assert runs


def test_a_function_that_was_compiled_around_part_of_the_model_sees_the_hook(plain):
    fresh_compiler()
    trunk = plain.transformer.forward
    fast, hook = torch.compile(lambda ids: trunk(ids)[0], backend="eager"), tiny.direction(plain, 0).steer(8)
    with torch.no_grad():
        before = fast(IDS)
        with tml.hooked(plain, hook):
            assert_close(fast(IDS), trunk(IDS)[0])
            assert_differs(fast(IDS), before)
        assert_close(fast(IDS), before)


def test_one_whole_graph_takes_a_hook_or_says_why_not(plain):
    hook = tiny.direction(plain, 0).steer(8)
    model = compiled(small(), "forward", fullgraph=True)
    with tml.hooked(model, hook), tml.hooked(plain, hook):
        assert_close(own_logits(model, IDS), own_logits(plain, IDS))
    model = compiled(small(), fullgraph=True)
    with tml.hooked(model, hook), pytest.raises(Exception, match="tokmix_lens hook"):
        own_logits(model, IDS)


def test_generate_with_a_static_cache_is_steered_as_with_the_default_one():
    fresh_compiler()
    model, config = (
        small(architecture="llama"),
        transformers.CompileConfig(backend="eager", mode=None),
    )
    config._compile_all_devices = True  # As on CUDA.
    ids, mask = tml.tokenize(model, TEXTS)
    options = {"attention_mask": mask, "max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    static = options | {"cache_implementation": "static", "compile_config": config}
    before = model.generate(ids, **static)
    for positions in ("all", "generated", "last"):
        with model.add_hook(tiny.direction(model, 0).steer(30, positions=positions)):
            wanted = model.generate(ids, **options)
            assert torch.equal(model.generate(ids, **static), wanted)
        assert not torch.equal(wanted, before)
    assert torch.equal(model.generate(ids, **static), before)
