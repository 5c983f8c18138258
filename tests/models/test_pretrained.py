"""Loading a model by name."""

import subprocess
import sys
from unittest import mock

import transformers

import tiny
import tokmix_lens as tml


def test_a_multimodal_model_without_a_processor_installs_nothing(tmp_path, monkeypatch):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=tiny.config("gemma3_text").to_dict(), vision_config=vision)
    plain = tiny.randomise(transformers.Gemma3ForConditionalGeneration(config))
    plain.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    # With these two replaced no command can run, whatever the loader tries.
    check_call = mock.Mock(side_effect=OSError)
    monkeypatch.setattr(subprocess, "check_call", check_call)
    monkeypatch.setattr(subprocess.Popen, "__init__", mock.Mock(side_effect=OSError))
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", mock.Mock(side_effect=OSError))

    model = tml.load_model(tmp_path, device="cpu")
    check_call.assert_not_called()
    assert subprocess.check_call is check_call
    tiny.assert_close(tiny.log_probs(model), tiny.log_probs(tml.attach(plain, tokenizer=tiny.tokenizer())))

    type(model).boot_transformers(str(tmp_path), device="cpu")
    assert "install" in check_call.call_args.args[0]  # TransformerLens by itself does try.
