"""The GPU gives what the CPU does. These are skipped without one."""

from dataclasses import replace

import pytest
import torch

import tiny
import tokmix_lens as tml
from tiny import TEXTS, assert_close, log_probs, settings, trained
from tokmix_lens.conca.config import NORMS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CODES = [70, 3]


@pytest.fixture
def on_gpu(host):
    return tiny.build(host, device="cuda")


def test_mixtures_and_their_verbs(plain, on_gpu, examples):
    probes = [tml.find_mixture(m, examples.text, examples.label, k=3, sites=[1]) for m in (plain, on_gpu)]
    assert probes[0].token_ids_.tolist() == probes[1].token_ids_.tolist()
    joy = probes[0].direction("positive")
    hooks = [joy.steer(alpha=4), joy.patch(tml.capture(plain, TEXTS[::-1], 1))]
    assert_close(log_probs(on_gpu, hooks=hooks).cpu(), log_probs(plain, hooks=hooks), 1e-3)
    assert tml.generate(on_gpu, TEXTS, hooks=hooks) == tml.generate(plain, TEXTS, hooks=hooks)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("norm", ["group", "batch"])
def test_dictionary_verbs_with_the_dictionary_on_either_device(plain, on_gpu, norm, device):
    conca, source = tiny.conca("final", kind=norm), tml.capture(plain, TEXTS, "final", pool="tokens")

    def results(model):
        hooks = [conca.splice(), conca.steer(3), conca.ablate(5), conca.patch(CODES, source)]
        with conca.record(model, CODES, grad=True) as seen:
            found = log_probs(model, hooks=hooks, grad=True)
        found[:, 5].sum().backward()
        contexts = torch.tensor(conca.top_contexts(source, model, k=2).value.to_numpy())
        return [tensor.detach().cpu() for tensor in (found, seen.codes, seen.grad, contexts)]

    wanted = results(plain)
    conca.to(device)
    assert_close(results(on_gpu), wanted, 2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model_from_capture_to_clamp(host, dtype, tmp_path):
    model = tiny.build(host, dtype=dtype, device="cuda")
    store = tml.capture(model, tiny.corpus(), 1, pool="tokens", to=tmp_path / "store")
    assert tml.train_conca(tml.stream(model, tiny.corpus(), 1), settings()).decoder.is_cuda
    tml.train_conca(store, settings(), to=tmp_path / "conca")
    conca = tml.load(tmp_path / "conca", model=model)
    clamped = tml.capture(model, TEXTS, 1, pool="tokens", hooks=[conca.clamp(3, 2.0)])
    assert conca.decoder.is_cuda
    assert (conca.encode(clamped, 3) - 2).abs().max() < 0.1


@pytest.mark.parametrize("step", ["plain", "auto"])
@pytest.mark.parametrize("norm", NORMS)
def test_training(norm, step, tmp_path):
    rows, config = tiny.token_rows(), tiny.surrogate(norm=norm, step=step, steps=200)
    on_cpu, mixed = trained(rows, config), trained(rows, config, device="cuda")
    full = trained(rows, replace(config, mixed_precision=False), device="cuda")
    if norm != "dropout":  # Its draws differ by device.
        assert_close(full(rows), on_cpu(rows), 0.02)
    assert not torch.equal(mixed.decoder, full.decoder)
    assert mixed.history.fvu.iloc[-1] < 1.2 * on_cpu.history.fvu.iloc[-1] + 1e-4
    trained(rows, replace(config, steps=70), device="cuda", to=tmp_path)
    tiny.assert_same_weights(trained(rows, config, device="cuda", to=tmp_path), mixed)


def test_compare_with_an_sae_trained_there(plain, examples):
    model, rows = tiny.build("bridge", device="cuda"), tiny.token_rows()
    named = {"conca": tiny.conca(), "sae": tml.train_sae(rows, width=128, steps=30, batch_size=128, k=8)}
    options = {"pairs": tml.read_pairs()[:200], "tasks": {"a": examples, "b": (examples[:99], examples[99:])}}
    found = tml.compare({name: d.cuda() for name, d in named.items()}, model, tiny.unseen(20), **options)
    assert (
        not named["sae"]
        .encode(tml.capture(model, TEXTS, 1, hooks=[named["sae"].ablate(range(9))]))[:, :9]
        .any()
    )
    assert tml.evals.align(*named.values(), rows).correlation.abs().mean() > 0.2
    wanted = tml.compare({name: d.cpu() for name, d in named.items()}, plain, tiny.unseen(20), **options)
    assert found.value.tolist() == pytest.approx(wanted.value.tolist(), abs=0.02)


def test_studies_and_measurements(plain, on_gpu, examples):
    def figures(model):
        direction, head = tiny.direction(plain), tml.unembedding(model)
        return [
            *tml.sweep(model, examples.text, examples.label, [2, 50], sites=[1], epochs=3).accuracy,
            *tml.activation_patching(model, [[0, 5, 6]], [[0, 7, 6]], (8, 9), along=direction).patched,
            *(tml.decompose(direction, head, **options).explained for options in ({"k": 3}, {"lasso": 1})),
            tml.kl(model, direction.steer(8), TEXTS),
        ]

    assert figures(on_gpu) == pytest.approx(figures(plain), abs=0.06)


def test_the_default_objective():
    rows, config = tiny.token_rows(), tml.ConCAConfig(width=128, batch_size=128, steps=100)
    on_cpu, mixed = trained(rows, config), trained(rows, config, device="cuda")
    assert mixed.history.penalty.iloc[-1] == pytest.approx(on_cpu.history.penalty.iloc[-1], rel=0.02)
    assert mixed.history.fvu.iloc[-1] < 1e-6
