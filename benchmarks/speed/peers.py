"""The same jobs on GPT-2, done with the host libraries alone."""

import torch
from transformer_lens import patching
from transformer_lens.tools.analysis.jacobian_lens_decomposition import get_sparse_decomposition
from transformers import AutoTokenizer

import tokmix_lens as tml

SITE = "blocks.7.hook_resid_post"
_TEMPLATE = "When{} and{} went to the shop,{} gave the bag to"
NAMES = [(" Mary", " John"), (" Tom", " James"), (" Dan", " Sid"), (" Amy", " Martin")]
CLEAN = [_TEMPLATE.format(a, b, b) for a, b in NAMES]
CORRUPTED = [_TEMPLATE.format(a, b, a) for a, b in NAMES]
WORDS = AutoTokenizer.from_pretrained("gpt2", pad_token="<|endoftext|>")


@torch.no_grad()
def run_with_cache(model, texts):
    """Filtered and stopped early, in batches of 32."""
    rows = []
    for start in range(0, len(texts), 32):
        ids = model.to_tokens(texts[start : start + 32])
        _, cache = model.run_with_cache(ids, names_filter=SITE, stop_at_layer=8)
        last = (ids != model.tokenizer.pad_token_id).sum(dim=1)  # BOS is the pad token too.
        rows.append(cache[SITE][torch.arange(len(ids)), last])
    return torch.cat(rows)


@torch.no_grad()
def hidden_states(model, texts):
    """The whole model in batches of 8. Its last hidden state is normed, and so left out."""
    rows = []
    for start in range(0, len(texts), 8):
        batch = WORDS(
            [WORDS.bos_token + text for text in texts[start : start + 8]], padding=True, return_tensors="pt"
        )
        states, last = (
            model(**batch, output_hidden_states=True).hidden_states,
            batch["attention_mask"].sum(dim=1) - 1,
        )
        rows.append(torch.stack([state[torch.arange(len(last)), last] for state in states[1:-1]], dim=1))
    return torch.cat(rows)


def decompose(vectors, atoms, k):
    rebuilt = torch.stack([get_sparse_decomposition(vector, atoms, k).reconstruction for vector in vectors])
    return 1 - (vectors - rebuilt).square().sum(dim=1) / vectors.square().sum(dim=1)


@torch.no_grad()
def patch(model, n):
    answers = torch.tensor([[model.to_single_token(name) for name in pair] for pair in NAMES[:n]])
    clean, corrupted = (tml.tokenize(model, texts[:n]).ids for texts in (CLEAN, CORRUPTED))
    _, cache = model.eval().run_with_cache(clean)
    return patching.get_act_patch_resid_pre(
        model, corrupted, cache, lambda logits: -logits[:, -1].gather(1, answers).diff().mean()
    )


def generate_each(model, direction, prompts, alphas):
    """One call of transformers' own `generate` for each strength, with all prompts in a batch."""
    (ids, mask), columns = tml.tokenize(model, prompts), []
    for alpha in alphas:
        with tml.hooked(model, direction.steer(alpha)):
            output = model.generate(
                ids, attention_mask=mask, max_new_tokens=20, do_sample=False, pad_token_id=WORDS.pad_token_id
            )
        columns.append(
            WORDS.batch_decode(
                output[:, ids.shape[1] :], skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )
    return [text for row in zip(*columns, strict=True) for text in row]
