"""Small random SAE-Lens SAEs for the tiny models, and SAE-Lens's own evaluation of one."""

import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata

import tiny

ARCHITECTURES = {
    "standard": {},
    "topk": {"k": 12},
    "topk-rescaled": {"k": 12, "rescale_acts_by_decoder_norm": True},
    "jumprelu": {},
    "gated": {},
    "abstopk": {"k": 12},
    "standard-layer-norm": {"normalize_activations": "layer_norm"},
    "standard-constant-norm": {"normalize_activations": "constant_norm_rescale"},
    "topk-layer-norm": {"k": 12, "normalize_activations": "layer_norm", "apply_b_dec_to_input": False},
}
CENTRED = {"center_writing_weights": True}


def sae(architecture="standard", changes=None, **metadata):
    known = {
        "model_name": tiny.checkpoint("gpt2"),
        "hook_name": "blocks.2.hook_resid_pre",
        "context_size": 16,
    }
    config = {"architecture": architecture.split("-")[0], "d_in": tiny.D_MODEL, "d_sae": 64}
    made = sae_lens.SAE.from_dict(config | ARCHITECTURES.get(architecture, {}) | (changes or {}))
    made.cfg.metadata = SAEMetadata(**known | {"prepend_bos": True} | metadata)
    generator = torch.Generator().manual_seed(0)
    for weight in made.parameters():
        weight.data = 0.15 * torch.randn(weight.shape, generator=generator)
    if hasattr(made, "W_enc") and made.W_enc is not None:
        made.W_enc.data = 0.2 * made.W_enc.data + made.W_dec.data.T
    if hasattr(made, "threshold"):
        made.threshold.data = made.threshold.data.abs()
    return made


def lens_model(host, **processing):
    """A model of SAE-Lens's own class."""
    if host == "hooked":
        model = tiny.build("hooked-processed" if processing else "hooked")
        model.__class__ = sae_lens.HookedSAETransformer
        model._acts_to_saes, model._transcoder_output_hooks = {}, {}
        return model
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

    return SAETransformerBridge.boot_transformers(tiny.checkpoint("gpt2"), device="cpu", **processing)


def run_evals(made, model, texts, n_batches=2):
    """SAE-Lens's figures, and the token rows that they are from."""
    from datasets import Dataset
    from sae_lens.evals import EvalConfig
    from sae_lens.training.activation_scaler import ActivationScaler

    dataset = Dataset.from_dict({"text": texts})
    size = min(32, made.cfg.metadata.context_size)
    store = sae_lens.ActivationsStore.from_sae(model, made, dataset=dataset, context_size=size, device="cpu")
    batches = [store.get_batch_tokens(4) for _ in range(n_batches)]
    served = iter(batches * 2)
    store.get_batch_tokens = lambda _: next(served)
    config = EvalConfig(
        4, n_batches, True, True, n_batches, compute_sparsity_metrics=True, compute_variance_metrics=True
    )
    groups = sae_lens.run_evals(made, store, model, ActivationScaler(), config)[0]
    return {name: value for group in groups.values() for name, value in group.items()}, torch.cat(
        batches
    ).tolist()
