"""The example page, with the real model, as a visitor uses it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

MAKE = Path(__file__).parents[2] / "examples/search/make.py"
SLOW = 60_000  # Milliseconds.

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def site(root, url):
    pytest.importorskip("huggingface_hub")
    subprocess.run([sys.executable, MAKE, root / "search"], check=True)
    return f"{url}/search/"


@pytest.fixture
def expect():
    expect = pytest.importorskip("playwright.sync_api").expect
    expect.set_options(timeout=SLOW)
    return expect


def test_a_visitor_searches_from_the_keyboard(browser, site, expect):
    with browser.new_page(viewport={"width": 340, "height": 700}) as page:
        requests = []
        problems = []
        page.context.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.add_init_script(
            "stages = []; new MutationObserver(() => stages.push(document.getElementById('stage')?.textContent))"
            ".observe(document, { childList: true, subtree: true })"
        )
        page.goto(site)
        page.keyboard.type("my bike has a flat")  # While it still loads.
        best = page.locator("#results button").first
        expect(best).to_contain_text("punctured bicycle tyre")
        expect(page.locator("#backend")).to_contain_text("WebAssembly, relaxed SIMD")
        expect(page.locator("#time")).to_have_text(re.compile(r"40 texts searched in \d+ ms"))
        assert "Downloading the model: 90 of 90 MB" in page.evaluate("stages")

        page.keyboard.press("Escape")
        page.keyboard.type("<b>I can't log in")
        expect(best).to_contain_text("forgotten password")
        page.keyboard.press("ArrowDown")
        expect(best).to_be_focused()
        page.keyboard.press("Enter")
        expect(best).to_contain_text("1.00")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert [url for url in requests if not url.startswith((site, "blob:"))] == []
        assert problems == []


def test_a_failed_download_is_shown(browser, site, expect):
    with browser.new_page() as page:
        page.context.route("**/model.weights*", lambda route: route.fulfill(status=503))
        page.goto(site)
        expect(page.get_by_role("alert")).to_contain_text("the server answered 503")


def test_the_tokens_are_berts(browser, site):
    from huggingface_hub import hf_hub_download

    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    )
    tokenizer.no_padding()
    texts = [
        "",
        "Héllo,  WÖRLD!\tIt's $5.20…",
        "unaffable 東京 naïveté 🙂",
        "x" * 101,
        "a\u200bb <i>c</i>",
        "go " * 200,
    ]
    script = """async ([site, texts]) => texts.map((await import(site + 'wordpiece.js'))
        .tokenizer(await (await fetch(site + 'vocab.txt')).text(), 128))"""
    with browser.new_page() as page:
        page.goto(site + "texts.json")
        assert page.evaluate(script, [site, texts]) == [tokenizer.encode(text).ids for text in texts]
