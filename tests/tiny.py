"""Tiny random models of each architecture, on each host. Nothing here needs the network."""

import functools
import os
import subprocess
import sys
import tempfile
import textwrap
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import tokmix_lens as tml

D_MODEL, N_LAYERS, N_CTX = 32, 3, 128
N_TOKENS, N_HEAD_ROWS = 700, 720
LENS_3 = version("transformer-lens").startswith("3.")
HOSTS = ["transformers", "nnsight", "bridge", "bridge-processed", *(["hooked", "hooked-processed"] * LENS_3)]
LENS_HOSTS = HOSTS[2:]
TEXTS = ["I", "The food was very good, and so was the wine.", "A dull film"]
VARIANTS = ["default", "layer", "batch", "group", "dropout"]
"""ConCA with our objective, and with each norm of the paper's."""
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_SIZES = {"hidden_size": D_MODEL, "num_hidden_layers": N_LAYERS, "num_attention_heads": 4}
_USUAL = _SIZES | {"intermediate_size": 64, "max_position_embeddings": N_CTX}
_GROUPED = _USUAL | {"num_key_value_heads": 2, "head_dim": 8}
_WINDOWED = _GROUPED | {"sliding_window": 4}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_OPT = _SIZES | {"ffn_dim": 64, "max_position_embeddings": N_CTX}
CONFIGS = {
    "gpt2": _SIZES | {"n_positions": N_CTX, "n_ctx": N_CTX},
    "gpt_neox": _USUAL,
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "phi": _USUAL | {"partial_rotary_factor": 0.5},
    "phi3": _USUAL,
    "gemma": _GROUPED,
    "gemma2": _WINDOWED | {"query_pre_attn_scalar": 8},
    "gemma3_text": _WINDOWED | {"query_pre_attn_scalar": 8, "sliding_window_pattern": 2},
    "gpt_oss": _WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "opt": _OPT,
    "bloom": _SIZES,
}
ARCHITECTURES = list(CONFIGS)
FURTHER = {
    "gpt_neo": _USUAL | {"attention_types": [[["global"], N_LAYERS]], "num_layers": N_LAYERS},
    "gptj": _SIZES | {"rotary_dim": 4},
    "mistral": _GROUPED,
    "mixtral": _GROUPED | {"num_local_experts": 2},
    "qwen2_moe": _GROUPED | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": _GROUPED | _EXPERTS,
}
CONFIGS |= FURTHER | {"starcoder2": _GROUPED}
PROJECTED_OPT = (("word_embed_proj_dim", 16), ("do_layer_norm_before", False))

_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=N_TOKENS,
        special_tokens=["<|end|>", "<|start|>", "<|stop|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(tml.sentiment_examples().text, trainer)
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|end|>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special)


def randomise(model, seed=0):
    """Default gains of 1 and biases of 0 would hide mistakes in folding."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            gain = weight.ndim == 1 and name.endswith("weight")
            weight.copy_(0.5 + noise.abs() * 0.5 if gain else 0.15 * noise + 0.02)
    return model.eval()


def config(architecture, **changes):
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "vocab_size": N_HEAD_ROWS}
    return transformers.AutoConfig.for_model(architecture, **CONFIGS[architecture] | ids | changes)


def checkpoint(architecture, seed=0, changes=()):
    return _checkpoint(architecture, seed, changes)


@functools.cache
def _checkpoint(architecture, seed, changes):
    # HookedTransformer guesses from a path's name, so the name must not be an architecture's.
    folder = Path(_FOLDER.name) / f"m{len(list(Path(_FOLDER.name).iterdir()))}"
    model = transformers.AutoModelForCausalLM.from_config(config(architecture, **dict(changes)))
    randomise(model, seed).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def build(host, architecture="gpt2", seed=0, changes=(), dtype=torch.float32, device="cpu"):
    """A model as a user would bring it: made by its own library, and not yet attached."""
    path = checkpoint(architecture, seed, changes)
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=dtype, attn_implementation="eager"
    ).to(device)
    words = transformers.AutoTokenizer.from_pretrained(path)
    if host == "transformers":
        return plain
    if host == "nnsight":
        from nnsight import TransformersModel

        return TransformersModel(plain, tokenizer=words, task="text-generation", device=device)
    if host.startswith("bridge"):
        from transformer_lens.model_bridge import TransformerBridge

        bridge = TransformerBridge.boot_transformers(
            path, hf_model=plain, tokenizer=words, dtype=dtype, device=device
        )
        if host.endswith("processed"):
            bridge.enable_compatibility_mode(disable_warnings=True)
        return bridge
    return _hooked_transformer(path, plain, words, host.endswith("processed"), dtype).to(device)


def _hooked_transformer(path, plain, words, processed, dtype):
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens import loading_from_pretrained as loading

    if plain.config.model_type == "gemma":  # Its loader knows Gemma's sizes only by the published names.
        cfg = HookedTransformerConfig(
            **{
                "n_layers": N_LAYERS,
                "d_model": D_MODEL,
                "n_ctx": N_CTX,
                "d_head": 8,
                "n_heads": 4,
                "d_mlp": 64,
            },
            **{
                "n_key_value_heads": 2,
                "d_vocab": N_HEAD_ROWS,
                "act_fn": "gelu_new",
                "eps": 1e-6,
                "rotary_dim": 8,
            },
            **{
                "normalization_type": "RMS",
                "final_rms": True,
                "gated_mlp": True,
                "positional_embedding_type": "rotary",
            },
            original_architecture="GemmaForCausalLM",
            device="cpu",
        )
    else:
        # Its loader reads this from where transformers 4 kept it.
        with mock.patch.object(transformers.PhiConfig, "partial_rotary_factor", 0.5, create=True):
            cfg = loading.get_pretrained_model_config(
                path, fold_ln=processed, device="cpu", dtype=dtype, n_ctx=N_CTX
            )
    model = HookedTransformer(cfg, words)
    steps = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
    weights = loading.get_pretrained_state_dict(path, cfg, plain, dtype=dtype)
    model.load_and_process_state_dict(weights, **dict.fromkeys(steps, processed))
    return model


@torch.no_grad()
def own_logits(model, ids, mask=None):
    """Logits `[batch, pos, vocab]` by the host's own call, as its user would get them."""
    kwargs = {} if mask is None else {"attention_mask": mask}
    if hasattr(model, "trace"):
        with model.trace({"input_ids": ids, **kwargs}):
            output = model.output.save()
        return output.logits
    if mask is not None and not hasattr(model, "cfg") and model.config.model_type != "bloom":
        kwargs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    output = model(ids, **kwargs)
    return getattr(output, "logits", output)


def own_generate(model, ids, steps, cache=True, eos=None):
    """Greedy token ids by the host's own `generate`."""
    if hasattr(model, "cfg"):
        stop = {"stop_at_eos": False} if eos is None else {"eos_token_id": eos}
        return model.generate(ids, steps, do_sample=False, use_past_kv_cache=cache, verbose=False, **stop)
    options = {"max_new_tokens": steps, "do_sample": False, "use_cache": cache, "eos_token_id": eos}
    if hasattr(model, "trace"):
        with model.generate({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, **options) as tracer:
            result = tracer.result.save()
        return result  # noqa: RET504
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)


def block(model, index):
    """The torch module of a GPT-2 block."""
    return (
        model.blocks[index]
        if hasattr(model, "cfg")
        else getattr(model, "_module", model).transformer.h[index]
    )


def direction(model, site=1, seed=0):
    return tml.Direction(
        torch.randn(D_MODEL, generator=torch.Generator().manual_seed(seed)), site, model=model
    )


def log_probs(model, texts=TEXTS, **options):
    return tml.logits(model, texts, **options).log_softmax(dim=-1)


def assert_close(found, wanted, atol=1e-4):
    torch.testing.assert_close(found, wanted, atol=atol, rtol=0)


def assert_differs(a, b, by=1e-2):
    assert (a - b).abs().max() > by


def corpus(n=120):
    """Texts of one to three sentences."""
    sentences = tml.sentiment_examples().text.tolist()
    return [" ".join(sentences[i : i + 1 + i % 3]) for i in range(n)]


def unseen(n=120):
    """Texts that are not in `corpus()`, on which the dictionaries here are trained."""
    return corpus(130 + n)[130:]


def settings(**changes):
    """A ConCA small enough to train in a moment, with the default objective."""
    small = {"width": 128, "batch_size": 128, "steps": 20, "warmup": 5, "penalty_rows": 32}
    return tml.ConCAConfig(**small | changes)


def surrogate(**changes):
    """The same with the paper's objective."""
    return settings(**{"objective": "surrogate", "alpha": 0.01} | changes)


def variant(name, **changes):
    """The settings of one of `VARIANTS`."""
    return settings(**changes) if name == "default" else surrogate(norm=name, **changes)


def trained(data, config=None, **options):
    return tml.train_conca(data, config or settings(), **{"device": "cpu", "progress": False} | options)


@functools.cache
def token_rows(site=1, host="transformers", architecture="gpt2"):
    return tml.capture(build(host, architecture), corpus(), site, pool="tokens")


def conca(site=1, host="transformers", architecture="gpt2", kind="default", **changes):
    return trained(token_rows(site, host, architecture), variant(kind, **changes))


def assert_same_weights(a, b):
    assert a.state_dict().keys() == b.state_dict().keys()
    for name, weight in a.state_dict().items():
        assert torch.equal(weight, b.state_dict()[name]), name


def run_script(folder, code, launcher=()):
    """Run Python in a process of its own, where this module can be imported."""
    (folder / "script.py").write_text(textwrap.dedent(code))
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, *launcher, "script.py"]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
