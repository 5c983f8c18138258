"""Find sentiment as ten tokens in GPT-2, steer with it, and check it against a random direction."""

import torch

import tokmix_lens as tml

model = tml.load_model("gpt2")
data = tml.sentiment_examples()

probe = tml.find_mixture(model, data.text, data.label, k=10, groups=data.group)
print(probe.tokens_, probe.report_, sep="\n\n")
joy = probe.direction("positive")

# Which words of a sentence score high along it?
print(joy.token_scores(model, "The plot was awful, but the music was lovely.")[["token", "score"]])

# How much does it favour " great" over " terrible", beside a random direction of the same length?
prompt = "I thought the film was"
great, terrible = tml.tokenize(model, [" great", " terrible"]).ids[:, -1]
noise = tml.Direction(torch.randn(768, generator=torch.Generator().manual_seed(0)), origin=joy.origin)
for name, direction in (("mixture", joy), ("random", noise)):
    for alpha in (-4, 0, 4):
        scores = tml.logits(model, prompt, hooks=[direction.steer(alpha)])[0]
        print(f"{name:8} alpha {alpha:2}: logit difference {scores[great] - scores[terrible]:+.2f}")

# An attached hook also acts on the model's own methods.
handle = model.add_hook(joy.steer(alpha=4))
print(model.generate(prompt, max_new_tokens=15, do_sample=False, verbose=False))
handle.remove()
