"""The pages in a real browser that has no network."""

import os
import shutil

import pytest

import studied
import tiny
import tokmix_lens as tml
from studied import HOSTILE

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not on PATH")


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page = browser.new_context(offline=True).new_page()
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on(
            "request",
            lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url),
        )
        yield page
        assert page.evaluate("window.ran") is None
        browser.close()
    assert problems == []


def test_the_report_draws_every_plot(page, tmp_path):
    results = {"probe": studied.fitted()[2], **studied.tables()}
    page.goto(tml.save_report(results, tmp_path / "report.html", title=HOSTILE).as_uri())
    assert page.locator(".js-plotly-plot").count() == len(results) + 2
    assert page.inner_text("h1") == HOSTILE
    assert HOSTILE in page.locator(".legendtext").all_text_contents()


def test_the_concept_browser_searches(page, plain, tmp_path):
    conca, rows = tiny.conca(), tml.capture(plain, [*tiny.corpus(30), f"Zebra {HOSTILE}"], 1, pool="tokens")
    page.goto(tml.save_browser(plain, conca, rows, tmp_path / "concepts.html").as_uri())
    assert page.inner_text("#count") == "128 of 128 codes"
    page.click("#more")
    assert page.locator(".card").count() == 60
    contexts = conca.top_contexts(rows, plain, k=5)
    for query in ("ZEBRA", "<b>"):
        wanted = contexts.code[
            (contexts.before + contexts.token + contexts.after).str.contains(query, case=False)
        ].nunique()
        page.fill("#search", query)
        assert 0 < wanted < 128
        assert page.inner_text("#count") == f"{wanted} of 128 codes"
        assert query.lower() in page.locator(".card").first.inner_text().lower()
    page.fill("#search", "#17")
    assert page.locator(".card h3").all_inner_texts() == ["Code 17"]
