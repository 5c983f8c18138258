"""An exported control vector, in a real llama.cpp."""

import json
import shutil
import subprocess

import gguf
import pytest

import tokmix_lens as tml

PROMPT, STEPS = "I thought the film was", 24


def convert(model, tokenizer, path):
    """A Llama-like model as GGUF, in float32."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring dimensions.
            weight = (
                weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
                .transpose(1, 2)
                .reshape(weight.shape)
            )
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.pretrained
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is not on PATH")
def test_llama_cpp_writes_what_we_do(examples, tmp_path):
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = tml.load_model(name, host="transformers", device="cpu")
    convert(model, AutoTokenizer.from_pretrained(name), tmp_path / "model.gguf")
    joy = (
        tml.TokenMixtureProbe(tml.unembedding(model))
        .fit(tml.capture(model, examples.text[:100], 15), examples.label[:100])
        .direction("positive")
    )
    tml.to_gguf(joy, tmp_path / "joy.gguf", alpha=6)
    command = [
        "llama-completion",
        "-m",
        "model.gguf",
        "--control-vector",
        "joy.gguf",
        "-p",
        PROMPT,
        "-n",
        str(STEPS),
    ]
    command += [
        "--temp",
        "0",
        "-no-cnv",
        "--no-display-prompt",
        "-c",
        "256",
        "-t",
        "1",
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
    ]
    served = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL
    ).stdout.strip()

    def ours(*hooks):
        return tml.generate(model, PROMPT, max_new_tokens=STEPS, hooks=hooks)[0].strip()

    assert served == ours(joy.steer(6))
    one_block_off = [tml.load(tmp_path / "joy.gguf").at(site).steer(1, units="vector") for site in (14, 16)]
    assert served not in [ours(), *map(ours, one_block_off)]
