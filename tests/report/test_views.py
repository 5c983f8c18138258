import html

import numpy as np
import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter

import lens_saes
import studied
import tiny
import tokmix_lens as tml
from studied import HOSTILE


def shown(thing, quoting=()):
    """The page, which has no markup from the data and, outside the texts that it quotes, no template."""
    page = DisplayFormatter().format(thing)[0]["text/html"]
    assert "<script" not in page
    assert "<b>" not in page
    body = html.unescape(page.partition("</style>")[2])
    for text in sorted(quoting, key=len, reverse=True):
        body = body.replace(text, "")
    assert "{" not in body
    return html.unescape(page)


def test_each_object_shows_a_summary(tmp_path):
    model, _, probe = studied.fitted()
    assert all(token.strip() in shown(probe) for token in probe.tokens_.token)
    assert f"{probe.report_.accuracy[0]:.1%}" in shown(probe)
    assert "not yet fitted" in shown(tml.TokenMixtureProbe(probe.head))
    assert HOSTILE in shown(probe.direction(HOSTILE))
    named = tml.decompose(tiny.direction(model), probe.head, 3)
    assert f"{named.explained:.1%}" in shown(named)
    assert f"{tiny.conca().history.fvu.iloc[-1]:.3%}" in shown(tiny.conca())
    assert "sparse" in shown(tml.from_sae_lens(lens_saes.sae()))
    assert "on disk" in shown(tml.capture(model, tiny.TEXTS, 1, to=tmp_path / "store"))
    table = studied.tables()["comparison"]
    assert HOSTILE in shown(table)
    assert "worse than" in shown(table)
    assert type(table[["metric"]]) is pd.DataFrame


def test_coloured_text_has_the_scores_and_whole_characters(plain):
    direction, conca, text = tiny.direction(plain), tiny.conca(), "<b>中 is\nfine"
    view = tml.show_scores(plain, direction, text)
    pd.testing.assert_frame_equal(view.table, direction.token_scores(plain, text))
    assert ">中<" in shown(view)
    wanted = conca.encode(tml.capture(plain, text, 1, pool="tokens"))[:, 7]
    assert tml.show_scores(plain, conca, text, code=7).table.score.tolist() == pytest.approx(
        wanted.tolist(), abs=1e-4
    )
    placed = tml.show_scores(plain, conca, text, code=7, site=1)
    assert placed.table.score.tolist() == pytest.approx(wanted.tolist(), abs=1e-4)
    with pytest.raises(ValueError, match="with code="):
        tml.show_scores(plain, conca, text)


def test_continuations_side_by_side(plain):
    direction = tiny.direction(plain)
    view = tml.show_steering(plain, direction, [HOSTILE, "I"], [0, 9], temperature=0)
    wanted = tml.generate(plain, [HOSTILE, "I"], hooks=[direction.steer(9)])
    assert view.table.query("alpha == 9").continuation.tolist() == wanted
    assert wanted[1] in shown(view, quoting=view.table.continuation)


@pytest.mark.parametrize("site", [1, "final"])
def test_a_concept_card(plain, site):
    conca, rows = tiny.conca(site), tiny.token_rows(site)
    page = shown(tml.show_concept(plain, conca, 7, rows, sae=conca))
    assert f"<mark>{conca.top_contexts(rows, plain, 7).token[0]}</mark>" in page
    assert "cosine: 7 (1.00)" in page


def test_a_page_replaces_only_a_page_of_ours(tmp_path):
    path, probe = tmp_path / "report.html", studied.fitted()[2]
    tml.save_report(pd.DataFrame({"a": [1]}), path)
    assert tiny.checkpoint("gpt2") not in tml.save_report(probe, path).read_text()
    path.write_text("mine")
    with pytest.raises(FileExistsError, match="not a page of ours"):
        tml.save_report(probe, path)
    assert path.read_text() == "mine"


def test_a_probe_that_is_not_shown_to_beat_chance_says_so_first(tmp_path):
    model, data, _ = studied.fitted()
    score = tml.capture(model, data.text, 0, pool="mean").tensor[:, 3]
    real = tml.find_mixture(model, data.text, score > score.median(), pool="mean", sites=[0])
    with pytest.warns(UserWarning, match="^Not shown to beat chance"):
        noise = tml.find_mixture(
            model, data.text, np.random.default_rng(0).permutation(data.label), sites=[0]
        )
    assert repr(noise).startswith("Not shown to beat chance")
    assert repr(real).startswith("TokenMixtureProbe(")
    assert shown(noise).index("Not shown to beat chance") < shown(noise).index("<h3>")
    assert "Not shown" not in shown(real)
    assert f"{real.report_.balanced[0]:.1%}" in shown(real).partition("Balanced accuracy")[2]
    body = tml.save_report({"a": real, "b": noise}, tmp_path / "page.html").read_text().rpartition("</h1>")[2]
    assert body.index("b: Not shown to beat chance") < body.index("<h2>")
