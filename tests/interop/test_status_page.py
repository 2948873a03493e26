"""The proxy's status page in Chromium. Screenshots go to .cache/screenshots."""

import shutil

import pytest
from aiohttp import web
from playwright.async_api import async_playwright, expect

from support.data import ROOT
from support.proxy import cut_streams, proxy_to, until
from underseal_sandbox import Sandbox
from underseal_sandbox.parties.model import GREETING

MARKUP = "<img/src=x/onerror=alert(1)>&amp;"

expect.set_options(timeout=30_000)


@pytest.fixture
async def page():
    chromium = shutil.which("chromium")
    assert chromium, "this test needs chromium on PATH"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        yield await browser.new_page(viewport={"width": 1000, "height": 800})
        await browser.close()


async def screenshot(page, name):
    await page.screenshot(path=ROOT / ".cache/screenshots" / f"{name}.png", full_page=True)


async def ask(page, prompt):
    await page.get_by_role("textbox").fill(prompt)
    await page.get_by_role("button", name="Send").click()


async def test_it_shows_the_checks_and_answers_a_prompt(page):
    problems, requests = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))
    with Sandbox(nodes=2) as sandbox:
        async with proxy_to(sandbox) as origin:
            await page.goto(origin)
            await expect(page.get_by_role("heading", level=1)).to_contain_text("A test service")
            await expect(page.locator("#summary")).to_contain_text("no hardware protection")
            await expect(page.locator("details[open] li")).to_have_count(10)
            await ask(page, "Où est la gare?")
            await expect(page.locator("#outcome")).to_have_text(
                "Answered by stand-in, from release sandbox."
            )
            assert await page.locator("#answer").text_content() == GREETING + "Où est la gare?"
            await screenshot(page, "status")
            await page.emulate_media(color_scheme="dark")
            await page.set_viewport_size({"width": 360, "height": 700})
            assert await page.evaluate("() => document.documentElement.scrollWidth") == 360
            await screenshot(page, "status-narrow-dark")
    assert not problems
    assert all(url.startswith(f"{origin}/") for url in requests)


async def test_names_and_answers_stay_text(page):
    with Sandbox(model=MARKUP) as sandbox:
        async with proxy_to(sandbox) as origin:
            await page.goto(origin)
            await ask(page, f"{MARKUP}\n\ndata: [DONE]")
            await expect(page.locator("#outcome")).to_contain_text(f"Answered by {MARKUP}")
    assert await page.locator("#answer").text_content() == f"{GREETING}{MARKUP}\n\ndata: [DONE]"
    await expect(page.locator("#nodes")).to_contain_text(MARKUP)
    await expect(page.locator("#releases")).to_contain_text(MARKUP)
    await expect(page.locator("img")).to_have_count(0)


async def test_a_failed_check_is_plain_to_see(page):
    with Sandbox(fault="unpublished-release") as sandbox:
        async with proxy_to(sandbox) as origin:
            await page.goto(origin)
            await expect(page.get_by_role("heading", level=1)).to_contain_text("Not verified")
            await expect(page.locator(".checks .bad")).to_contain_text("never published")
            await expect(page.get_by_role("button", name="Send")).to_have_count(0)
            await expect(page.locator("#summary")).to_contain_text("never published")
            await screenshot(page, "status-failed")


async def test_the_verdict_on_real_hardware_follows_the_nodes(page):
    """No real hardware is at hand, so the page is told that the sandbox is real."""

    changes = {"simulated": False}

    async def as_if_real(route):
        facts = await (await route.fetch()).json()
        facts["report"] |= changes
        await route.fulfill(json=facts)

    headline = page.get_by_role("heading", level=1)
    await page.route("**/status.json", as_if_real)
    with Sandbox(nodes=2) as sandbox:
        async with proxy_to(sandbox) as origin:
            await page.goto(origin)
            await expect(headline).to_have_text(
                "Verified, if you trust its publisher and its operator"
            )
            await expect(page.locator("#trusted")).to_contain_text(".env file")
            changes["trusted"] = []
            await page.get_by_role("button", name="Check again").click()
            await expect(headline).to_have_text("The service is verified")
            del changes["trusted"]
            sandbox.stop("node-2")
            await page.get_by_role("button", name="Check again").click()
            await expect(headline).to_have_text("Some machines did not pass")
            await page.unroute("**/status.json")
    await page.get_by_role("button", name="Check again").click()
    await expect(page.locator("#summary")).to_contain_text("the proxy is not running")


async def test_stopping_and_a_cut_answer(page, monkeypatch):
    with Sandbox(delay=3600) as sandbox:
        model = sandbox.parties["model"]
        async with proxy_to(sandbox) as origin:
            await page.goto(origin)
            await ask(page, "hello")
            await until(lambda: model.active)
            await page.get_by_role("button", name="Stop").click()
            await until(lambda: not model.active)
            await expect(page.locator("#outcome")).to_have_text("Stopped.")
            cut = cut_streams(model, monkeypatch)
            await ask(page, "hello")
            await expect(page.locator("#answer")).to_contain_text("I I")
            cut.set()
            await expect(page.locator("#outcome")).to_contain_text("No complete answer")


async def test_another_page_cannot_use_the_proxy(page, aiohttp_raw_server):
    async def blank(request):
        return web.Response(text="<p>Another site", content_type="text/html")

    other = await aiohttp_raw_server(blank)
    script = """async (origin) => {
        const body = JSON.stringify({model: "stand-in", prompt: "hello"});
        await fetch(origin + "/v1/completions", {method: "POST", mode: "no-cors", body});
    }"""
    with Sandbox() as sandbox:
        async with proxy_to(sandbox) as origin:
            await page.goto(str(other.make_url("/")))
            await page.evaluate(script, origin)
        assert not sandbox.parties["model"].received
