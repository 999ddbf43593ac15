"""The live page, in headless Chromium."""

import asyncio
import contextlib

import pytest
from playwright.async_api import expect

from tests.browser import WIDTHS, fits, open_page
from tests.mocks import MockWorker, chat, gateway, usage
from tests.router.callers import ADMIN, ADMIN_KEY, LONG, caller, tenant

MARKUP = "<img/src=x/onerror=alert(1)>"
LEAST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (...layers) => {
    for (const layer of layers) { canvas.fillStyle = layer; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => value / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const tones = ["green", "amber", "red", "violet", "grey", "blue"];
  return Math.min(...["section", "body"].flatMap((where) => tones.map((tone) => {
    const parent = document.querySelector(where), chip = document.createElement("span");
    chip.className = `chip ${tone}`;
    const { color, backgroundColor } = getComputedStyle(parent.appendChild(chip));
    const behind = luminance(getComputedStyle(parent).backgroundColor, backgroundColor);
    chip.remove();
    return Math.max(luminance(color) / behind, behind / luminance(color));
  })));
}"""


@pytest.fixture
async def page():
    async with open_page() as page:
        yield page


async def test_the_page_follows_the_fleet_and_shows_names_as_text(page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    async with MockWorker() as worker:
        worker.usage = usage(1000, 250)
        entry = {"url": worker.url, "name": MARKUP, "labels": {"gpu": MARKUP}}
        async with gateway(entry) as front:
            await page.goto(f"{front.url}/admin/live")
            await expect(page.locator("#decisions")).to_have_text("No request has ended yet.")
            await expect(page.locator("#next")).to_contain_text(f"curl {front.url}/v1/chat")
            for ending in ("One. ", "Two. ", "Three. "):
                await front.post(chat(LONG + ending * 200, stream=True))
            await expect(page.locator("#decisions .chip")).to_have_text(["match", "match", "cold"])
            await expect(page.locator(".tile", has_text="Hit rate")).to_contain_text("25%")
            await expect(page.locator(".tile", has_text="first token")).to_contain_text(" ms")
            await expect(page.locator("#branches td").nth(3)).to_have_text("3")
            cells = page.locator("#workers td")
            await expect(cells).to_contain_text([MARKUP, "up", "0", "25%", "3", MARKUP])
            assert await page.locator("img").count() == 0

            await page.get_by_role("button", name="Pause").click()
            await expect(page.get_by_role("status")).to_contain_text("paused")
            await worker.__aexit__()
            await page.get_by_role("button", name="Resume").click()
            await expect(cells.nth(1)).to_contain_text("down")
            await expect(page.locator("#problems")).to_contain_text("No worker is in service")
            await page.get_by_role("button", name="Pause").click()
        await expect(page.get_by_role("status")).to_contain_text("no answer")
    assert {url.partition("?")[0] for url in asked} == {
        f"{front.url}/admin/live",
        f"{front.url}/admin/activity",
    }


async def test_the_page_shows_nothing_until_it_has_the_admin_key(page):
    async def sign_in(key):
        await page.get_by_label("Admin key").fill(key)
        await page.keyboard.press("Enter")

    team = [tenant("team")]
    async with MockWorker() as worker:
        async with gateway(worker, tenants=team, admin_key=ADMIN_KEY) as front:
            for path in ("/admin/live", "/admin/activity"):
                refusal = await front.http.get(path, headers=caller("team"))
                assert refusal.status_code == 401 and worker.name not in refusal.text
                assert (await front.http.get(path, headers=ADMIN)).status_code == 200
            await page.goto(f"{front.url}/admin/live")
            await sign_in("wrong-ключ")
            await expect(page.get_by_role("alert")).to_have_text("The admin key is not valid.")
            assert worker.name not in await page.content()
            await sign_in(ADMIN_KEY)
            await expect(page.locator("#workers")).to_contain_text(worker.name)
            await page.reload()
            await expect(page.locator("#workers")).to_contain_text(worker.name)
            assert ADMIN_KEY not in page.url
        async with gateway(worker, tenants=team) as front:
            await page.goto(f"{front.url}/admin/live")
            await expect(page.get_by_role("alert")).to_contain_text("set admin_key")


async def test_an_incident_among_64_workers_is_seen_first_and_followed_by_keyboard(page):
    async with contextlib.AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(MockWorker()) for _ in range(64)]
        entries = [{"url": each.url, "name": f"gpu-{n}"} for n, each in enumerate(workers)]
        settings = {"admin_key": ADMIN_KEY, "health": {"interval": 0.5}}
        front = await stack.enter_async_context(gateway(*entries, **settings))
        for name, word in [("first", "nine"), ("second", "ten")]:
            body = chat(f"{LONG[:400]} It is {word} o'clock. {LONG}", stream=True)
            await front.post(body, headers={"x-request-id": name})
        await asyncio.gather(*(front.post(chat(f"Hello {n}")) for n in range(40)))
        await workers[57].__aexit__()
        await front.http.delete("/admin/workers/gpu-60", headers=ADMIN)
        await page.goto(f"{front.url}/admin/live")
        await expect(page.get_by_label("Admin key")).to_be_focused()
        await page.keyboard.type(ADMIN_KEY + "\n")

        trouble = page.locator("#problems li")
        await expect(trouble).to_contain_text(["down gpu-57 since", "left gpu-60 since"])
        for width in WIDTHS:
            assert await fits(page, width)
            await expect(trouble.last).to_be_in_viewport()
        for scheme in ("dark", "light"):
            await page.emulate_media(color_scheme=scheme)
            assert await page.evaluate(LEAST_CONTRAST) >= 4.5
        assert await page.locator("[title]").count() == 0

        async def tab_to(target):
            for _ in range(40):
                await page.keyboard.press("Tab")
                if await target.evaluate("node => node === document.activeElement"):
                    return
            raise AssertionError(f"{target} is out of the keyboard's reach")

        await tab_to(page.get_by_label("Request id"))
        await page.keyboard.type("second")
        await expect(page.locator("#detail")).to_contain_text("parts from a cached prompt at")
        await expect(page.locator("#detail")).to_contain_text("Decode")
        assert "clock" not in await page.locator("main").inner_text()
        await tab_to(by_state := page.get_by_role("button", name="State"))
        await page.keyboard.press("Enter")
        name = page.locator("#workers td").first
        await expect(name).to_have_text("gpu-57")

        await name.select_text()
        await front.post(chat("One more"))
        await expect(page.locator(".tile").first).to_contain_text("43 in five minutes")
        assert await page.evaluate("getSelection().toString()") == "gpu-57"
        await expect(by_state).to_be_attached()

        await page.set_viewport_size({"width": 390, "height": 800})
        await page.locator("#workers td").nth(8).scroll_into_view_if_needed()
        await expect(name).to_be_in_viewport()
        await page.get_by_label("Filter workers").fill("DOWN")
        await expect(page.locator("#workers tbody tr")).to_have_count(1)
