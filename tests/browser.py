"""Headless Chromium."""

import contextlib

from playwright.async_api import async_playwright, expect

from tests.tools import tool

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
WIDTHS = (390, 1280)

expect.set_options(timeout=20_000)


@contextlib.asynccontextmanager
async def open_page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=tool("chromium"), args=OFFLINE)
        page, errors = await browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security" in line.text and errors.append(line))
        yield page
        await browser.close()
    assert not errors


async def fits(page, width):
    """Whether the page needs no scrolling sideways at that width."""
    await page.set_viewport_size({"width": width, "height": 800})
    return await page.evaluate("document.documentElement.scrollWidth") <= width
