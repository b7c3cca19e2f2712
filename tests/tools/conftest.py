"""Real browsers, for the inspector's page."""

import functools
import importlib.util
import itertools
import os
import shutil

import pytest
from pages import READY

FLAGS = [
    "--disable-features=IsolateSandboxedIframes",  # Playwright may miss a frame in another process
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

PROGRAMS = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}


@pytest.fixture(scope="module")
def browser():
    """Gives a tab of the browser of that name."""
    stop = pytest.fail if "CI" in os.environ else pytest.skip
    if not importlib.util.find_spec("playwright"):
        stop("the page's tests need Playwright")
    with importlib.import_module("playwright.sync_api").sync_playwright() as playwright:

        @functools.cache
        def tab(name):
            if not (path := next(filter(None, map(shutil.which, PROGRAMS[name])), None)):
                stop(f"this test needs `{name}` on PATH")
            options = {"args": FLAGS} if name == "chromium" else {"channel": "moz-firefox"}
            return getattr(playwright, name).launch(executable_path=path, **options).new_page()

        yield tab


@pytest.fixture
def show(browser, request, tmp_path):
    """Opens a report, or markup. No test may cause a message, an error or a request."""
    tab, trouble = browser(getattr(request, "param", "chromium")), []
    paths = (tmp_path / f"report{number}.html" for number in itertools.count())
    listeners = {
        "console": lambda message: trouble.append(message.text),
        "pageerror": lambda error: trouble.append(error.stack or str(error)),
        "request": lambda own: own.url.startswith(tmp_path.as_uri()) or trouble.append(own.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def show(report, size=(1400, 1300), **options):
        path = next(paths)
        if isinstance(report, str):
            path.write_text(report, encoding="utf-8")
        else:
            report.save_html(path, **options)
        tab.set_viewport_size({"width": size[0], "height": size[1]})
        tab.goto(path.as_uri())
        if not isinstance(report, str):
            tab.wait_for_selector(READY)
        return tab

    yield show
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert trouble == []
