"""The live page, in headless Chromium."""

import pytest
from playwright.async_api import async_playwright, expect

from tests.mocks import MockWorker, chat, gateway, usage
from tests.router.callers import ADMIN, ADMIN_KEY, LONG, caller, tenant
from tests.tools import tool

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = "<img/src=x/onerror=alert(1)>"

expect.set_options(timeout=20_000)


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=tool("chromium"), args=OFFLINE)
        page, errors = await browser.new_page(), []
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Content Security" in line.text and errors.append(line))
        yield page
        await browser.close()
    assert not errors


async def test_the_page_follows_the_fleet_and_shows_names_as_text(page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    async with MockWorker() as worker:
        worker.usage = usage(1000, 250)
        entry = {"url": worker.url, "name": MARKUP, "labels": {"gpu": MARKUP}}
        async with gateway(entry) as front:
            await page.goto(f"{front.url}/admin/live")
            await expect(page.locator("#decisions")).to_have_text("No request has ended yet.")
            for ending in ("One. ", "Two. ", "Three. "):
                await front.post(chat(LONG + ending * 200, stream=True))
            await expect(page.locator("#decisions .chip")).to_have_text(["match", "match", "cold"])
            await expect(page.locator(".tile", has_text="Hit rate")).to_contain_text("25%")
            await expect(page.locator(".tile", has_text="first token")).to_contain_text(" ms")
            await expect(page.locator("#branches td").nth(3)).to_have_text("3")
            cells = page.locator("#workers td")
            await expect(cells).to_contain_text([MARKUP, "up", MARKUP, "0", "25%", "3"])
            assert await page.locator("img").count() == 0

            await page.get_by_role("button", name="Pause").click()
            await expect(page.get_by_role("status")).to_have_text("paused")
            await worker.__aexit__()
            await page.get_by_role("button", name="Resume").click()
            await expect(cells.nth(1)).to_contain_text("down")
            await expect(page.locator("#problems")).to_contain_text("No worker is in service")
        await expect(page.get_by_role("status")).to_contain_text("no answer")
    assert set(asked) == {f"{front.url}/admin/live", f"{front.url}/admin/activity"}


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
