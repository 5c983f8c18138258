import numpy as np
import pytest

import tiny
import tokmix_lens as tml

PROMPTS = [f"The {noun} was" for noun in ("food", "film", "wine", "room", "book", "day", "car", "show")]


def count_the(texts):
    return [text.count(" the") for text in texts]


def test_a_planted_effect_is_found_and_a_random_direction_has_none(plain, examples):
    word, seen = tml.from_words(["the"], tml.unembedding(plain), site=2), []

    def judge(texts):
        seen.extend(texts)
        return count_the(texts)

    data = {
        "texts": examples.text,
        "labels": examples.label,
        "label": "positive",
        "instruction": "Say zebra.",
    }
    options = {"kls": [0.3], "neutral": tiny.TEXTS, "max_new_tokens": 8}
    table = tml.evaluate_steering(plain, word, PROMPTS, judge, **data, **options).set_index(
        ["method", "sign"]
    )
    assert set(table.index.levels[0]) == {
        "unsteered",
        "token mixture",
        "difference in means",
        "dense probe",
        "random",
        "prompt",
    }
    assert table.kl[table.budget.notna()].tolist() == pytest.approx([0.3] * 8, rel=0.011)
    ours, control = table.loc["token mixture", 1], table.loc["random", 1]
    assert ours.low > np.nanmax([control.effect, control.high])
    assert (ours.wrong_way, ours.n) == (0, 32)
    assert control.lead == pytest.approx(ours.effect - control.effect)
    assert control.lead_low > 0
    assert table.kl["prompt", 1] > 0
    assert all(text.startswith("The ") and "zebra" not in text for text in seen)

    prompts = np.repeat(PROMPTS, 4).tolist()
    endings = tml.generate(
        plain, prompts, hooks=[word.steer(ours.alpha)], max_new_tokens=8, temperature=0.7, top_k=40
    )
    assert ours.score == np.mean(count_the(endings))
    reverse = tml.evaluate_steering(
        plain,
        word,
        PROMPTS,
        lambda t: -np.array(count_the(t)),
        alphas=[ours.alpha],
        signs=[1],
        n_random=0,
        neutral=tiny.TEXTS,
        max_new_tokens=8,
    )
    assert reverse.effect[1] == -ours.effect
    assert reverse.wrong_way[1] > 0.8


def test_a_chat_is_calibrated_on_replies(plain):
    direction, options = tiny.direction(plain), {"neutral": tiny.TEXTS, "max_new_tokens": 1, "samples": 1}
    table = tml.evaluate_steering(
        plain, direction, PROMPTS, count_the, kls=[0.05], signs=[1], instruction="Hi.", chat=True, **options
    )
    assert tml.kl(plain, direction.steer(table.alpha[1]), tiny.TEXTS, chat=True) == pytest.approx(
        0.05, rel=0.011
    )
    assert table.kl.iloc[-1] > 0


def test_rendered_chats_give_what_their_plain_prompts_give_with_chat(plain):
    words, direction = tiny.tokenizer(), tiny.direction(plain)
    rendered = [
        words.apply_chat_template(
            [{"role": "user", "content": p}], tokenize=False, add_generation_prompt=True
        )
        for p in PROMPTS
    ]
    options = {"alphas": [4], "signs": np.array([1]), "n_random": 0, "samples": 1, "instruction": "Be sad."}
    options |= {"judge": lambda texts: list(map(len, texts)), "neutral": tiny.TEXTS, "max_new_tokens": 4}
    wanted = tml.evaluate_steering(plain, direction, PROMPTS, chat=True, **options)
    for chat in (False, True):
        assert tml.evaluate_steering(plain, direction, rendered, chat=chat, **options).equals(wanted)


def test_an_instruction_is_scored_in_the_sign_that_it_asks_for(plain):
    def prompted(instruction, signs):
        options = {"alphas": [1], "n_random": 0, "neutral": tiny.TEXTS, "max_new_tokens": 4, "samples": 1}
        table = tml.evaluate_steering(
            plain,
            tiny.direction(plain),
            PROMPTS,
            lambda texts: [sum(text.encode()) for text in texts],
            instruction=instruction,
            signs=signs,
            **options,
        )
        return table[table.method == "prompt"].set_index("sign")

    toward, away = prompted("Be dull.", [1]), prompted("Be dull.", [-1])
    assert toward.effect[1] == away.effect[-1]
    assert toward.wrong_way[1] + away.wrong_way[-1] == 1
    both = prompted({1: "Be glad.", -1: "Be dull."}, [1, -1])
    assert (both.index.tolist(), both.wrong_way[-1]) == ([1, -1], away.wrong_way[-1])
    with pytest.raises(ValueError, match="some of the signs"):
        prompted({-1: "Be dull."}, [1])


@pytest.mark.parametrize(
    ("judge", "options", "message"),
    [
        (lambda texts: [{"label": "POSITIVE"}] * len(texts), {}, "finite number for each"),
        (lambda texts: [1], {}, "finite number for each"),
        (count_the, {"kls": [1], "alphas": [1]}, "one of them"),
        (count_the, {"alphas": [-1]}, "positive"),
        (count_the, {"texts": ["a", "b"], "labels": [0, 1]}, "label="),
    ],
)
def test_bad_input(plain, judge, options, message):
    with pytest.raises(ValueError, match=message):
        tml.evaluate_steering(
            plain, tiny.direction(plain), PROMPTS, judge, max_new_tokens=1, neutral=tiny.TEXTS, **options
        )
