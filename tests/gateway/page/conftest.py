import itertools

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from rig import media
from rig.browser import ADMIN_KEY, CHROMIUM, LONG_TEAM, sign_in
from rig.site import UNITS, Site

expect.set_options(timeout=90_000)
_TEAMS = [f"team{number}" for number in range(40)]
_unused_teams = itertools.cycle(_TEAMS)


@pytest.fixture(scope="session")
def page_site(tmp_path_factory):
    """No worker serves the unit `idle`, so its jobs stay queued. A key's secret is its name."""
    teams = "\n".join(f'keys.{name} = {{ key = "{name}" }}' for name in (*_TEAMS, LONG_TEAM))
    tables = f"""{UNITS}
        [units.idle]
        kind = "whisper"
        model = "openai/whisper-base"
        [residency]
        max_units = 0
        [gateway]
        flower_url = "https://flower.example"
        keys.ops = {{ key = "{ADMIN_KEY}", admin = true }}
        keys.admin = {{ key = "admin", admin = true }}
        keys.single = {{ key = "single", max_active = 1 }}
        keys.metered = {{ key = "metered", requests_per_minute = 30 }}
        {teams}
    """
    with Site(tmp_path_factory.mktemp("page"), tables=tables) as site:
        units = "asr,asr-fast,tts,echo,diarize"
        site.start("worker", "--name", "w1", "--units", units, log="w1")
        site.gateway_process = site.gateway()
        yield site


@pytest.fixture
def site(page_site):
    return page_site


@pytest.fixture
def team():
    """The name of a team that has no jobs or voices yet."""
    return next(_unused_teams)


@pytest.fixture(scope="module")
def browser(page_site):
    talk = np.append(media.sentence(media.FIRST), media.silence(2))
    flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={media.save(page_site.folder / 'microphone.wav', talk)}",
    ]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def visit(site, browser):
    """Opens a view in a new tab, and signs in. The test fails if a script throws, or requests another site.

    The tab's `questions` are those that the page has asked. Each is answered with its `answer`.
    """
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    faults = []
    context.set_default_timeout(90_000)
    context.on("request", lambda each: site.base in each.url or faults.append(each.url))

    def open_view(view, key=ADMIN_KEY):
        page = context.new_page()
        page.questions, page.answer = [], True

        def reply(dialog):
            page.questions.append(dialog.message)
            return dialog.accept() if page.answer else dialog.dismiss()

        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", reply)
        page.goto(f"{site.base}/#{view}")
        sign_in(page, key)
        return page

    yield open_view
    context.close()
    assert faults == []
