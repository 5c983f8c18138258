"""From a SAE-Lens release to a comparison, on GPT-2."""

import json

import pytest
import sae_lens
import torch
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError
from safetensors.torch import save_file

import tiny
import tokmix_lens as tml

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")]
RELEASE, HOOK = "gpt2-small-res-jb", "blocks.8.hook_resid_pre"
TEXTS = tiny.corpus(276)


@pytest.fixture(scope="module")
def gpt2():
    return tml.load_model("gpt2")


def centred_rows(texts):
    """By SAE-Lens's own loading, with the release's processing."""
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

    model = SAETransformerBridge.boot_transformers("gpt2", device="cpu", center_writing_weights=True)
    return tml.capture(model, texts, HOOK, pool="tokens")


def test_the_release_workflow(gpt2, tmp_path, monkeypatch):
    rows = centred_rows(TEXTS[:120])
    trained = tml.train_sae(
        rows, "standard", width=1024, steps=150, batch_size=256, lr=3e-3, l1_coefficient=1.0
    )
    folder = tmp_path / HOOK
    folder.mkdir()
    # The release predates SAE-Lens 6, and its centring is recorded only in SAE-Lens's own list of releases.
    config = {
        "model_name": "gpt2-small",
        "hook_point": HOOK,
        "hook_point_layer": 8,
        "hook_point_head_index": None,
    }
    config |= {"context_size": 128, "d_in": 768, "d_sae": 1024, "dtype": "torch.float32", "device": "cuda"}
    (folder / "cfg.json").write_text(json.dumps(config))
    save_file(trained.sae.state_dict(), folder / "sae_weights.safetensors")

    def download(repo_id, filename, **_):
        assert repo_id == "jbloom/GPT2-Small-SAEs-Reformatted"
        if not (tmp_path / filename).exists():
            raise EntryNotFoundError(filename)
        return str(tmp_path / filename)

    monkeypatch.setattr(sae_lens.loading.pretrained_sae_loaders, "hf_hub_download", download)
    released = sae_lens.SAE.from_pretrained(RELEASE, HOOK)
    sae = tml.from_sae_lens(released)
    acts = tml.capture(gpt2, TEXTS[:120], like=sae, pool="tokens")
    assert (acts.site, acts.origin.centred, rows.origin.centred) == (7, False, True)
    wanted = released.encode(rows.tensor).detach().cpu()
    tiny.assert_close(sae.encode(acts), wanted, 2e-3)
    tiny.assert_close(tml.from_sae_lens(RELEASE, HOOK, model=gpt2).encode(acts), wanted, 2e-3)
    tiny.assert_differs(released.encode(acts.tensor), wanted)

    # Narrower than the model: a wider ConCA's decoder inverts its encoder, whatever that has learned.
    conca = tml.train_conca(acts, tml.ConCAConfig(width=256, steps=150, batch_size=512))
    pairs = tml.read_pairs().groupby("concept").head(8)[:40]
    with pytest.warns(UserWarning, match="too few for a covariance"):
        table = tml.compare({"conca": conca, "sae": sae}, gpt2, TEXTS[200:], pairs=pairs, max_tokens=400)
    found = table.set_index(["dictionary", "metric"]).value
    assert found["neurons", "fvu"] < 1e-6 < found["sae", "fvu"] < 1
    assert 0.01 < found["conca", "fvu"] < 0.6 * found["untrained 256", "fvu"]
    assert found["untrained 256", "top1_match"] + 0.15 < found["conca", "top1_match"] < 1
    assert 1 < found["sae", "l0"] < 512


def test_the_real_release(gpt2):
    try:
        sae = tml.from_sae_lens(RELEASE, HOOK)
    except (HfHubHTTPError, LocalEntryNotFoundError):
        pytest.skip(f"{RELEASE} can't be downloaded")
    found = tml.evals.fidelity(sae, gpt2, TEXTS[:60]).set_index("metric").value
    assert found["ce_recovered"] > 0.9
    acts = tml.capture(gpt2, TEXTS[:9], like=sae, pool="tokens")
    with torch.no_grad():
        tiny.assert_close(sae.encode(acts), tml.to_sae_lens(sae).encode(centred_rows(TEXTS[:9]).tensor), 0.01)
