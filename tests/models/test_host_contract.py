"""One contract for every host and architecture, held against edits written out by hand."""

import functools

import pytest
import torch

import tiny
import tokmix_lens as tml
from brought import compiled, lora, together
from tiny import TEXTS, assert_close, assert_differs, log_probs
from tokmix_lens.models.hosts.transformers import LAYOUTS

SOURCES = ["What a day", "It rained", "Nothing at all to report here"]
CASES = [
    (host, architecture)
    for architecture in tiny.ARCHITECTURES
    for host in tiny.HOSTS
    # HookedTransformer can configure these only at their published sizes.
    if not (host.startswith("hooked") and architecture in ("gemma2", "gemma3_text"))
    # TransformerLens 3's weight processing changes GPT-OSS's own log-probabilities, by 0.15 here.
    and not (tiny.LENS_3 and host.endswith("processed") and architecture == "gpt_oss")
] + [("transformers", architecture) for architecture in tiny.FURTHER]


def edits(direction, source):
    return {
        "steer": [direction.steer(alpha=6)],
        "steer last": [direction.steer(alpha=-6, positions="last")],
        "ablate": [direction.ablate()],
        "patch": [direction.patch(source)],
        "steer, then ablate the last": [direction.steer(alpha=6), direction.ablate(positions="last")],
    }


@functools.cache
def by_hand(architecture):
    """Each edit's log-probabilities from solo runs of an unattached model, with a plain torch hook."""
    model, direction = (
        tiny.build("transformers", architecture),
        tiny.direction(tiny.build("transformers", architecture)),
    )
    layer = model.get_submodule(LAYOUTS[architecture][0])[1]
    layer_norm = isinstance(model.get_submodule(LAYOUTS[architecture][1]), torch.nn.LayerNorm)
    vector = direction.vector.detach()
    push = vector / vector.norm() * 6 * direction.origin.typical_norm / 16
    unit = torch.nn.functional.normalize(vector - vector.mean() * layer_norm, dim=0)

    def run(text, edit):
        def hook(module, args, output):
            edit(output[0][0] if isinstance(output, tuple) else output[0])

        with torch.no_grad(), layer.register_forward_hook(hook):
            return model(torch.tensor([[0, *tiny.tokenizer().encode(text)]])).logits[0, -1].log_softmax(0)

    def set_to(rows, value):
        rows += (value - rows @ unit)[:, None] * unit

    scores = []
    for text in SOURCES:
        run(text, lambda h: scores.append(h[-1] @ unit))
    plain = {
        "none": lambda h, i: None,
        "steer": lambda h, i: h.add_(push),
        "steer last": lambda h, i: h[-1].sub_(push),
        "ablate": lambda h, i: set_to(h[1:], 0),
        "patch": lambda h, i: set_to(h[-1:], scores[i]),
        "steer, then ablate the last": lambda h, i: set_to(h.add_(push)[-1:], 0),
    }
    return direction, {
        name: torch.stack([run(text, functools.partial(edit, i=i)) for i, text in enumerate(TEXTS)])
        for name, edit in plain.items()
    }


@pytest.mark.parametrize(("host", "architecture"), CASES)
def test_every_edit_agrees_on_every_host(host, architecture):
    direction, wanted = by_hand(architecture)
    model = tiny.build(host, architecture)
    ids, mask = tml.tokenize(model, TEXTS)
    tiny.own_logits(
        model, torch.ones(1, tiny.N_CTX).long()
    )  # HookedTransformer's ALiBi table grows with use.
    before = tiny.own_logits(model, ids, mask)
    assert_close(log_probs(model), wanted["none"], 1e-3)

    for name, hooks in edits(direction, tml.capture(model, SOURCES, site=1)).items():
        assert_differs(wanted[name], wanted["none"])
        assert_close(log_probs(model, hooks=hooks), wanted[name], 1e-3)
        handles = [model.add_hook(hook) for hook in hooks]
        assert_close(tiny.own_logits(model, ids, mask)[:, -1].log_softmax(1), wanted[name], 1e-3)
        for handle in handles:
            handle.remove()
        assert torch.equal(tiny.own_logits(model, ids, mask), before)

    hooks = [direction.steer(alpha=8, positions="generated"), direction.ablate(positions="prompt")]
    solo = [tml.generate(model, text, max_new_tokens=6, hooks=hooks, use_cache=False)[0] for text in TEXTS]
    assert tml.generate(model, TEXTS, max_new_tokens=6, hooks=hooks) == solo


@pytest.mark.parametrize("how", ["compiled", "lora"])
def test_every_edit_agrees_on_a_wrapped_model(how):
    direction, wanted = by_hand("llama")
    model = tiny.build("transformers", "llama")
    if how == "compiled":
        model = compiled(model)
    else:  # The weights are those by hand, but part of each is in the adapter.
        model = lora(model)
        for layer in model.modules():
            if hasattr(layer, "get_delta_weight"):
                layer.base_layer.weight.data -= layer.get_delta_weight("default")
    ids, mask = tml.tokenize(model, TEXTS)
    before = tiny.own_logits(model, ids, mask)
    for name, hooks in edits(direction, tml.capture(model, SOURCES, site=1)).items():
        assert_close(log_probs(model, hooks=hooks), wanted[name], 1e-3)
        with model.add_hook(hooks):
            assert_close(tiny.own_logits(model, ids, mask)[:, -1].log_softmax(1), wanted[name], 1e-3)
        assert torch.equal(tiny.own_logits(model, ids, mask), before)


def test_every_edit_agrees_when_threads_make_them_at_once(model):
    direction, wanted = by_hand("gpt2")
    cases = edits(direction, tml.capture(model, SOURCES, site=1)) | {"none": []}
    jobs = [functools.partial(log_probs, model, hooks=hooks) for hooks in cases.values()]
    for name, results in zip(cases, together(jobs, 2), strict=True):
        for found in results:
            assert_close(found, wanted[name], 1e-3)


@pytest.mark.parametrize("site", [1, "final"])
@pytest.mark.parametrize(("host", "architecture"), [case for case in CASES if "-" in case[0]])
def test_tokens_and_saved_directions_move_between_raw_and_processed(
    host, architecture, site, examples, tmp_path
):
    data = examples[:80]
    models = tiny.build("transformers", architecture), tiny.build(host, architecture)
    acts = [tml.capture(model, data.text, site, pool="mean") for model in models]
    probes = [
        tml.TokenMixtureProbe(tml.unembedding(m), k=5).fit(a, data.label)
        for m, a in zip(models, acts, strict=True)
    ]
    assert [a.origin.processing for a in acts] == ["raw", "processed"]
    assert probes[0].tokens_.token.tolist() == probes[1].tokens_.token.tolist()
    assert probes[0].predict_proba(acts[1]) == pytest.approx(probes[1].predict_proba(acts[0]), abs=1e-3)

    sources = [tml.capture(model, SOURCES, site) for model in models]
    for probe in probes:
        folder = probe.direction("positive").save(tmp_path / "joy")
        first, second = (
            edits(tml.load(folder, model=m), s) for m, s in zip(models, sources[::-1], strict=True)
        )
        for name in first:
            assert_close(
                log_probs(models[1], hooks=second[name]), log_probs(models[0], hooks=first[name]), 1e-3
            )
        assert_differs(log_probs(models[1], hooks=second["steer"]), log_probs(models[1]))
