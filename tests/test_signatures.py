"""Editors and notebooks show every keyword, and one that is passed on has the same default everywhere."""

import inspect

import pytest

import tokmix_lens as tml
from tokmix_lens.capturing.capture import _Keywords

# These take any field of a config, or any argument of another library's loader.
OPEN_ENDED = {"load_model", "reproduce_conca", "synthetic_graph", "train_sae"}


def keywords(function):
    found = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in found if each.kind is each.KEYWORD_ONLY}


def test_no_public_function_hides_its_keywords():
    owners = [tml, tml.evals, tml.plots]
    public = {name: getattr(owner, name) for owner in owners for name in owner.__all__}
    for kind in (tml.Direction, tml.Dictionary, tml.Activations, tml.TokenMixtureProbe):
        public |= {f"{kind.__name__}.{name}": value for name, value in vars(kind).items() if name[0] != "_"}
    functions = {name: each for name, each in public.items() if inspect.isfunction(each) and each.__doc__}
    hiding = {name for name, each in functions.items() if "**" in str(inspect.signature(each))}
    assert hiding == OPEN_ENDED


def test_captures_overloads_list_its_keywords():
    assert set(_Keywords.__annotations__) == set(keywords(tml.capture))


@pytest.mark.parametrize(
    ("source", "users"),
    [
        (tml.capture, [tml.find_mixture, tml.sweep, tml.show_scores, tml.Direction.token_scores]),
        (tml.capture, [tml.brain_alignment, tml.evals.capture_pairs, tml.evals.capture_tasks]),
        (tml.generate, [tml.sweep_strengths, tml.logits]),
        (tml.Direction.steer, [tml.Direction.steer_at, tml.Dictionary.steer]),
    ],
)
def test_a_keyword_that_is_passed_on_keeps_its_default(source, users):
    defaults = keywords(source)
    for user in users:
        shared = {name: value for name, value in keywords(user).items() if name in defaults}
        assert shared
        assert shared == {name: defaults[name] for name in shared}, user
