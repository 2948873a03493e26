"""The proxy's status page in Chromium. Screenshots go to .cache/screenshots."""

import asyncio
import json
import shutil

import pytest
from aiohttp import web
from msgspec.structs import replace
from playwright.async_api import async_playwright, expect

from support.data import ROOT
from support.proxy import as_real, cut_streams, proxy_to, until
from support.service import DONE, begin_stream, prompts, refresh_logs, scripted_model
from underseal_publisher.issuer.accounts import Accounts
from underseal_publisher.issuer.keys import folder
from underseal_sandbox import Sandbox
from underseal_sandbox.parties.model import GREETING

MARKUP = "<img/src=x/onerror=alert(1)>&amp;"

TEST_SERVICE = "caution", "A test service: send nothing private"
TRUSTING = {"trust_operator": True, "trust_publisher": True}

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
    """Takes one at a phone's width too, where nothing may stick out."""
    for suffix, width in (("-narrow", 360), ("", 1000)):
        await page.set_viewport_size({"width": width, "height": 800})
        assert await page.evaluate("() => document.documentElement.scrollWidth") == width
        path = ROOT / ".cache/screenshots" / f"{name}{suffix}.png"
        await page.screenshot(path=path, full_page=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def leads(page, tone, headline):
    await expect(page.get_by_role("heading", level=1)).to_have_text(headline)
    await expect(page.locator("#verdict")).to_have_class(f"verdict {tone}")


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
            await screenshot(page, "status-dark")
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
            await leads(page, "danger", "A machine does not run the published software")
            await expect(page.locator(".checks .danger")).to_contain_text("never published")
            await expect(button(page, "Send")).to_have_count(0)
            await expect(page.locator("#summary")).to_contain_text("never published")
            await expect(page.locator("#findings")).to_contain_text("no hardware protection")
            await screenshot(page, "status-failed")


async def test_an_attack_leads_before_an_outage(page, monkeypatch):
    with Sandbox(fault="swapped-key", nodes=3) as sandbox:
        sandbox.stop("node-1")
        async with proxy_to(as_real(sandbox, monkeypatch), **TRUSTING) as origin:
            await page.goto(origin)
            await leads(page, "danger", "A machine offered keys that cannot be trusted")
            await expect(page.locator("#summary")).to_contain_text("node-2, node-3 failed the key")
            await expect(page.locator("#step")).to_contain_text("Tell the service")
            await expect(page.locator("#findings .stopped")).to_contain_text("node-1 gave no")
            await screenshot(page, "status-attack")


async def test_the_banners_of_real_hardware(page, monkeypatch):
    with Sandbox(nodes=2, workload="dstack") as sandbox:
        real = as_real(sandbox, monkeypatch)
        async with proxy_to(real) as origin:
            await page.goto(origin)
            await leads(page, "stopped", "This service needs you to trust its publisher")
            await expect(page.locator("#step")).to_contain_text("with --trust-publisher.")
            await screenshot(page, "status-choice")
        async with proxy_to(real, trust_publisher=True) as origin:
            await page.goto(origin)
            await leads(page, "caution", "Verified, if you trust its publisher")
            await expect(page.locator("#trusted")).to_contain_text("The service’s publisher.")  # noqa: RUF001
            await screenshot(page, "status-trusting")
        async with proxy_to(real, witnesses=real.witnesses) as origin:
            await page.goto(origin)
            await leads(page, "good", "The service is verified")
            await expect(page.locator("#verdict")).to_contain_text("You can ask. 2 of 2 machines")
            await expect(page.locator("#pretend")).to_be_hidden()
            await screenshot(page, "status-verified")

            sandbox.stop("node-2")
            await button(page, "Check again").click()
            await leads(page, "caution", "1 of 2 machines cannot be reached")
            await expect(button(page, "Send")).to_be_enabled()
            sandbox.stop("node-1")
            await ask(page, "hello")
            await leads(page, "stopped", "The last prompt failed")
            await expect(page.locator(".badge").first).to_have_text("not checked since")
            await expect(page.locator("#verdict")).not_to_contain_text("Nothing to do")
            await screenshot(page, "status-prompt-failed")
            await button(page, "Check again").click()
            await leads(page, "stopped", "The service is down")

            sandbox.stop("relay")
            await button(page, "Check again").click()
            await leads(page, "stopped", "The relay cannot be reached")
            await expect(page.locator(".danger")).to_have_count(0)
            await expect(page.locator("#can-ask")).to_have_text("No prompt will be sent.")
            await expect(button(page, "Send")).to_be_disabled()
            await screenshot(page, "status-relay-down")
    await button(page, "Check again").click()
    await expect(page.locator("#summary")).to_contain_text("the proxy is not running")


async def test_nothing_reads_as_passed_during_a_check(page, shared):
    held = asyncio.Event()

    async def slowly(route):
        await held.wait()
        await route.continue_()

    async with proxy_to(shared) as origin:
        await page.goto(origin)
        await leads(page, *TEST_SERVICE)
        await page.route("**/status.json", slowly)
        await button(page, "Check again").press("Enter")
        await leads(page, "", "Checking the service…")
        await expect(page.locator(".badge")).to_have_text("checking…")
        await expect(page.locator(".checks .good")).to_have_count(0)
        await expect(button(page, "Send")).to_be_disabled()
        await screenshot(page, "status-checking")
        held.set()
        await expect(page.locator(".badge")).to_have_text("passed, simulated")
        await expect(button(page, "Check again")).to_be_focused()


async def test_it_says_whether_there_are_tokens_and_a_double_click_spends_one(page):
    with Sandbox(tokens=True, delay=0.05) as sandbox:
        with Accounts(folder(sandbox.publisher)) as accounts:
            small = accounts.add("small", 2, days=1)
        for key, headline in [
            (None, "The proxy has no account key"),
            ("wrong", "Your account key was refused"),
        ]:
            async with proxy_to(sandbox, api_key=key) as origin:
                await page.goto(origin)
                await leads(page, "stopped", headline)
                await expect(page.locator("#step")).to_contain_text("UNDERSEAL_API_KEY")
                await expect(button(page, "Send")).to_be_disabled()
        await expect(page.locator("#issuer")).to_be_visible()
        await expect(page.locator("#issuer-trust")).to_contain_text("not for your first prompts")
        await screenshot(page, "status-wrong-key")
        async with proxy_to(sandbox, api_key=small) as origin:
            await page.goto(origin)
            await expect(page.locator("#verdict")).to_contain_text("You can ask. 2 tokens left")
            await page.get_by_role("textbox").fill("hello")
            await button(page, "Send").dblclick(delay=30)
            await expect(page.locator("#outcome")).to_contain_text("Answered")
            await expect(page.locator("#tally")).to_contain_text("1 token left")
            await expect(button(page, "Send")).to_be_focused()
            assert len(prompts(sandbox)) == 1
            await screenshot(page, "status-tokens")
            await button(page, "Send").press("Enter")
            await leads(page, "stopped", "Your quota is used up")
            await expect(button(page, "Send")).to_be_disabled()


def chunk(finish_reason=None, **delta):
    choice = {"delta": delta, "finish_reason": finish_reason}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


@pytest.mark.parametrize(
    ("events", "outcome"),
    [
        (chunk("length", content="It was"), "Cut short: the model reached its length limit."),
        (chunk("length", reasoning_content="Hm"), "length limit while it was reasoning."),
        (chunk("stop", reasoning="Hm"), "No answer: the model stopped while it was reasoning."),
        (None, "server failed with status 500"),
    ],
)
async def test_what_is_no_whole_answer_is_not_called_one(page, shared, events, outcome):
    async def model(request):
        if events is None:
            return web.Response(status=500, text="<h1>Oops</h1>", content_type="text/html")
        response = await begin_stream(request)
        await response.write(events + DONE)
        return response

    with scripted_model(shared, model):
        async with proxy_to(shared) as origin:
            await page.goto(origin)
            await ask(page, "hello")
            await expect(page.locator("#outcome")).to_contain_text(outcome)
    await expect(page.locator("#reasoning")).to_be_visible(visible="reasoning" in outcome)


async def test_only_a_served_model_is_offered_and_it_can_be_copied(page):
    def with_another(manifest):
        (release,) = manifest.releases
        models = (*release.models, replace(release.models[0], name="unserved"))
        return replace(manifest, releases=(replace(release, models=models),))

    await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    with Sandbox() as sandbox:
        sandbox.publisher.update(with_another)
        refresh_logs(sandbox)
        async with proxy_to(sandbox) as origin:
            await page.goto(origin)
            await expect(page.locator("#releases")).to_contain_text("unserved")
            await expect(page.locator("option")).to_have_text(["stand-in"])
            await expect(page.locator("#settings")).not_to_contain_text("unserved")
            for text in ("stand-in", f"{origin}/v1"):
                await button(page, f"Copy {text}").click()
                await expect(button(page, f"Copy {text}")).to_have_text("Copied")
                await expect(button(page, f"Copy {text}")).to_be_focused()
                assert await page.evaluate("() => navigator.clipboard.readText()") == text


@pytest.mark.parametrize("address", ["http://me:secret@{}/", "http://{}/key/secret/"])
async def test_behind_a_key(page, shared, address):
    async with proxy_to(shared, key="secret") as origin:
        await page.goto(address.format(origin.removeprefix("http://")))
        await ask(page, "hello")
        await expect(page.locator("#outcome")).to_contain_text("Answered")
        await expect(page.locator("#settings")).to_contain_text("/key/KEY")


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
            await expect(button(page, "Stop")).to_be_focused()
            cut = cut_streams(model, monkeypatch)
            await ask(page, "hello")
            await expect(page.locator("#answer")).to_contain_text("I I")
            cut.set()
            await expect(page.locator("#outcome")).to_contain_text("No complete answer")


async def test_another_page_can_use_the_proxy_only_if_allowed(page, aiohttp_raw_server):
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
        allowed = """async (origin) => {
            const body = JSON.stringify({model: "stand-in", prompt: "hello"});
            const headers = {authorization: "Bearer k", "content-type": "application/json"};
            const answer = await fetch(origin + "/v1/completions", {method: "POST", headers, body});
            return JSON.parse(answer.headers.get("underseal-receipt")).node;
        }"""
        async with proxy_to(sandbox, key="k", origins=[str(other.make_url("/"))]) as origin:
            assert await page.evaluate(allowed, origin) == "node-1"
