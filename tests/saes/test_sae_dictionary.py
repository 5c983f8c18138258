import copy
import functools
from pathlib import Path

import pytest
import sae_lens
import torch
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

import lens_saes
import tiny
import tokmix_lens as tml
from lens_saes import ARCHITECTURES, CENTRED
from tiny import TEXTS, assert_close, assert_differs, log_probs

LENS = ["bridge", *["hooked"] * tiny.LENS_3]
CODES = [5, 40, 17]
PAIR = [[0, 5, 6, 7, 8], [0, 9, 10]], [[0, 11, 12, 13, 14], [0, 15, 16]]
shared_model = functools.cache(tiny.build)


def rows(model, texts=TEXTS, **options):
    return tml.capture(model, texts, 1, pool="tokens", **options)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "matching_pursuit"])
def test_an_adapted_sae_is_sae_lenss_own_and_saves(architecture, plain, tmp_path):
    sae, acts = lens_saes.sae(architecture), tiny.token_rows()
    before = copy.deepcopy(sae.state_dict())
    z = sae.encode(acts.tensor).detach()
    wanted = sae.decode(z).detach()
    sae.save_model(tmp_path / "theirs")
    adapted = tml.from_sae_lens(sae)
    for dictionary in (
        adapted,
        copy.deepcopy(adapted),
        tml.from_sae_lens(tmp_path / "theirs", model=plain),
        tml.load(adapted.save(tmp_path / "ours"), model=plain),
        tml.from_sae_lens(tml.to_sae_lens(adapted)),
    ):
        found = dictionary.encode(acts)
        dictionary.encode(acts[::-1])  # A normalising SAE must not decode with this call's scales.
        assert_close(found, z)
        assert_close(dictionary.decode(found), wanted)
        assert_close(dictionary.decode(z, rows=acts), wanted)
        assert_close(rows(plain, tiny.corpus(), hooks=[dictionary.splice()]).tensor, wanted)
        assert not found.requires_grad
    torch.testing.assert_close(sae.state_dict(), before)
    assert sae.training
    assert sae.W_dec.requires_grad


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "matching_pursuit"])
def test_edits_equal_those_made_by_hand_through_sae_lens(architecture, host):
    sae, model = lens_saes.sae(architecture), shared_model(host)
    if host.endswith("processed"):
        sae = lens_saes.sae(architecture, model_from_pretrained_kwargs=CENTRED)
    dictionary, before = tml.from_sae_lens(sae), rows(model, PAIR[0])
    source, x = rows(model, PAIR[1]), before.tensor

    @torch.no_grad()
    def by_hand(codes, values):
        z = sae.encode(x)
        error = x - sae.decode(z)
        z = sae.encode(x)  # An SAE that normalises rows decodes once for each encoding.
        z[:, codes] = values
        return sae.decode(z) + error

    other = sae.encode(source.tensor).detach()
    active = sae.encode(x).count_nonzero(dim=0).topk(6).indices.tolist()
    for hook, wanted in [
        (dictionary.ablate(active), by_hand(active, 0)),
        (dictionary.ablate(active[0], to=0.5), by_hand(active[0], 0.5)),
        (dictionary.clamp(CODES, [3.0, 1e-3, 0]), by_hand(CODES, torch.tensor([3.0, 1e-3, 0]))),
        (dictionary.patch(active, source), by_hand(active, other[:, active])),
        (dictionary.patch(None, source), by_hand(slice(None), other)),
        (dictionary.patch(range(64), source), by_hand(slice(None), other)),
    ]:
        assert_close(rows(model, PAIR[0], hooks=[hook]).tensor, wanted, 1e-5)
        assert_differs(wanted, x)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_what_changes_no_feature_changes_nothing(architecture, plain):
    dictionary, before = tml.from_sae_lens(lens_saes.sae(architecture)), rows(plain)
    now = dictionary.encode(before)
    code = int((now.count_nonzero(dim=0) - len(now) // 2).abs().argmin())
    after, off = rows(plain, hooks=[dictionary.ablate(code)]), now[:, code] == 0
    assert 0 < off.sum() < len(off)
    assert torch.equal(after.tensor[off], before.tensor[off])
    for codes in (range(64), None):
        assert_close(log_probs(plain, hooks=[dictionary.patch(codes, before)]), log_probs(plain))
    with dictionary.record(plain, 5, grad=True) as seen:
        log_probs(plain, grad=True)[:, 3].sum().backward()
    assert_close(seen.codes[:, 0], now[:, 5])
    assert seen.grad.any()


def test_on_is_a_features_highest_value_once_that_is_measured():
    dictionary = tml.from_sae_lens(lens_saes.sae())
    with pytest.raises(ValueError, match="measure_levels"):
        dictionary.clamp(5)
    dictionary.measure_levels(tiny.token_rows())
    assert_close(dictionary.level("on"), dictionary.encode(tiny.token_rows()).amax(dim=0))


@pytest.mark.parametrize("bound", [False, True])
def test_an_sae_that_expects_centred_weights_acts_alike_on_every_host(model, bound):
    sae, centred = lens_saes.sae(model_from_pretrained_kwargs=CENTRED), tiny.build("bridge-processed")
    dictionary = tml.from_sae_lens(sae, model=model if bound else None)
    assert_close(dictionary.encode(rows(model)), sae.encode(rows(centred).tensor).detach())
    for hook in (
        dictionary.splice(),
        dictionary.ablate(CODES),
        dictionary.clamp(5, 3.0),
        dictionary.steer(5),
    ):
        assert_close(log_probs(model, hooks=[hook]), log_probs(centred, hooks=[hook]), 1e-3)
        assert_differs(log_probs(model, hooks=[hook]), log_probs(model))
    assert_differs(sae.encode(tiny.token_rows().tensor), dictionary.encode(tiny.token_rows()))


def test_an_sae_of_the_raw_stream_refuses_centred_weights(plain):
    centred = lens_saes.lens_model("bridge", **CENTRED)
    for dictionary in (tml.from_sae_lens(lens_saes.sae()), tml.from_sae_lens(lens_saes.sae(), model=plain)):
        for use in (lambda d: log_probs(centred, hooks=[d.splice()]), lambda d: d.encode(rows(centred))):
            with pytest.raises(ValueError, match="trained on the raw stream"):
                use(dictionary)
    blind = tml.from_sae_lens(lens_saes.sae("standard-layer-norm"))
    assert_close(log_probs(centred, hooks=[blind.splice()]), log_probs(plain, hooks=[blind.splice()]), 1e-3)


@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("blocks.0.hook_resid_pre", "embed"),
        ("blocks.1.hook_resid_post", 1),
        ("model.layers.2", 2),
        ("transformer.h.0", 0),
    ],
)
def test_capture_follows_the_saes_site_bos_and_context(plain, name, site):
    dictionary = tml.from_sae_lens(lens_saes.sae(hook_name=name, prepend_bos=False, context_size=9))
    wanted = tml.capture(plain, tiny.corpus(5), site, pool="tokens", pack="split", bos=False, max_length=9)
    assert torch.equal(
        tml.capture(plain, tiny.corpus(5), like=dictionary, pool="tokens").tensor, wanted.tensor
    )


def test_another_model_is_refused_by_name_unless_vouched_for(plain):
    sae = lens_saes.sae(model_name="pythia-70m-deduped")
    for use in (
        lambda: tml.from_sae_lens(sae, model=plain),
        lambda: tml.capture(plain, TEXTS, like=tml.from_sae_lens(sae)),
        lambda: log_probs(plain, hooks=[tml.from_sae_lens(sae).steer(3)]),
    ):
        with pytest.raises(ValueError, match="another model: pythia-70m-deduped"):
            use()
    vouched = tml.from_sae_lens(sae, model=plain, transfer=True)
    assert_differs(log_probs(plain, hooks=[vouched.splice()]), log_probs(plain))
    with pytest.raises(ValueError, match="another model"):
        vouched.check(tiny.build("transformers", seed=1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lens_saes.sae(hook_name="blocks.1.hook_mlp_out"), "one between blocks"),
        (lambda: lens_saes.sae(hook_name="blocks.1.hook_resid_mid"), "one between blocks"),
        (lambda: lens_saes.sae(hook_name=None), "metadata.hook_name"),
        (lambda: lens_saes.sae(changes={"normalize_activations": "expected_average_only_in"}), "Fold it in"),
        (lambda: lens_saes.sae("transcoder", {"d_out": 32, "apply_b_dec_to_input": False}), "no Dictionary"),
        (lambda: lens_saes.sae(seqpos_slice=(5, -5)), "seqpos_slice"),
        (lambda: lens_saes.sae(seqpos_slice=[None, None, 2]), "seqpos_slice"),
        (lambda: "gpt2-small-res-jb", "also pass the SAE's id"),
        (lambda: torch.ones(3), "Wanted an SAE"),
    ],
)
def test_what_cannot_be_adapted_exactly_is_refused(make, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        tml.from_sae_lens(make())


@pytest.mark.parametrize(
    ("positions", "length"), [((None,), 16), ([1, None], 16), ((1, -4), 12), ((0, 9), 9)]
)
def test_no_window_reaches_past_the_positions_that_an_sae_was_trained_on(plain, positions, length):
    dictionary = tml.from_sae_lens(lens_saes.sae(seqpos_slice=positions))
    assert tml.capture(plain, TEXTS, like=dictionary, pool="tokens").tokenisation["max_length"] == length


def named(name):
    model = tiny.build("transformers")
    tml.attach(model, tokenizer=tiny.tokenizer()).config.name_or_path = name
    return model


@pytest.mark.parametrize(
    ("release", "loaders_name", "own", "other"),
    [
        (
            "llama_scope_r1_distill",
            "meta-llama/Llama-3.1-8B",
            "deepseek-ai/DeepSeek-R1-Distill-Llama-8B",
            "meta-llama/Llama-3.1-8B",
        ),
        ("gemma-scope-9b-it-res", "gemma-2-9b-it", "google/gemma-2-9b-it", "google/gemma-2-9b"),
    ],
)
def test_a_release_that_sae_lens_misnames_fits_its_own_model_alone(release, loaders_name, own, other):
    for listed_as in set(get_pretrained_saes_directory()[release].neuronpedia_id.values()):
        sae = lens_saes.sae(model_name=loaders_name, neuronpedia_id=listed_as)
        assert tml.from_sae_lens(sae).expects.model.endswith(own.partition("/")[2])
    assert tml.from_sae_lens(sae, model=named(own)).origin.model == own
    with pytest.raises(ValueError, match="another model"):
        tml.from_sae_lens(sae, model=named(other))


@pytest.mark.parametrize(
    "folder",
    [
        r"C:\Users\me\models\Pythia-70m",
        "D:\\pythia-70m\\",
        r"C:\hub\models--EleutherAI--pythia-70m\snapshots\a39f36b",
        "/data/hub/models--EleutherAI--pythia-70m/snapshots/a39f36b/",
    ],
)
def test_a_model_folder_of_any_system_matches_by_its_name(folder):
    model = named(folder)
    assert tml.from_sae_lens(lens_saes.sae(model_name="pythia-70m"), model=model).origin is not None
    with pytest.raises(ValueError, match="another model"):
        tml.from_sae_lens(lens_saes.sae(model_name="pythia-70m-deduped"), model=model)


def test_no_local_path_is_saved_or_exported(plain, tmp_path):
    theirs = tml.from_sae_lens(lens_saes.sae(dataset_path="/home/me/corpus"), model=plain)
    ours = tml.train_sae(tiny.token_rows(), width=64, steps=2, batch_size=64, k=4, progress=False)
    for i, dictionary in enumerate((theirs, ours, tiny.conca())):
        dictionary.save(tmp_path / f"saved-{i}")
        tml.to_sae_lens(dictionary).save_model(tmp_path / f"exported-{i}")
        tml.from_sae_lens(tmp_path / f"exported-{i}", model=plain)
    written = "".join(path.read_text() for path in tmp_path.rglob("*.json"))
    assert written.count('"hook_name"') == 5
    assert Path(tiny.checkpoint("gpt2")).parent.name not in written
    assert "/home/me" not in written


def test_a_training_batchtopk_encodes_each_row_by_itself():
    metadata = lens_saes.sae().cfg.metadata
    sae = sae_lens.BatchTopKTrainingSAE(
        sae_lens.BatchTopKTrainingSAEConfig(d_in=32, d_sae=64, k=4, metadata=metadata)
    )
    sae.topk_threshold.fill_(0.01)
    dictionary, acts = tml.from_sae_lens(sae), tiny.token_rows()
    assert_close(dictionary.encode(acts[:1]), dictionary.encode(acts)[:1])
    assert dictionary.encode(acts[:1]).any()


@pytest.mark.parametrize("processing", [{}, CENTRED])
@pytest.mark.parametrize("host", LENS)
def test_our_figures_equal_those_of_run_evals(host, processing, plain):
    model = lens_saes.lens_model(host, **processing)
    dictionary = tml.from_sae_lens(lens_saes.sae("topk", model_from_pretrained_kwargs=processing))
    theirs, ids = lens_saes.run_evals(tml.to_sae_lens(dictionary, model=model), model, tiny.corpus(30))
    assert any(0 in row[1:] for row in ids)
    names = {
        "ce_clean": "without_sae",
        "ce_spliced": "with_sae",
        "ce_zeroed": "with_ablation",
        "ce_recovered": "score",
    }
    for own in (model, plain):
        ours = tml.evals.fidelity(dictionary, own, ids).set_index("metric").value
        for name, other in names.items():
            assert ours[name] == pytest.approx(
                theirs[f"ce_loss_{other}"], rel=1e-3 if other == "score" else 1e-5
            )
