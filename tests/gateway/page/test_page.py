"""The page, in a real browser, on a real fleet."""

import base64
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from rig import media, until, words
from rig.site import UNITS, Site

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=90_000)
DROP = """(files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, data] of files)
        dataTransfer.items.add(new File([Uint8Array.from(atob(data), (each) => each.charCodeAt(0))], name));
    document.getElementById("drop").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tables = f"""{UNITS}
        [units.idle]
        kind = "whisper"
        model = "openai/whisper-base"
        [residency]
        max_units = 0
        [gateway]
        flower_url = "https://flower.example"
        keys.ops = {{ key = "ключ", admin = true }}
        keys.team = {{ key = "team" }}
    """
    with Site(tmp_path_factory.mktemp("page"), tables=tables) as site:
        site.start("worker", "--name", "w1", "--units", "asr,asr-fast,tts,echo,diarize", log="w1")
        site.server = site.gateway()
        yield site


@pytest.fixture(scope="module")
def browser(site):
    talk = media.save(
        site.folder / "microphone.wav", np.append(media.sentence(media.FIRST), media.silence(2))
    )
    flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={talk}",
    ]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def visit(site, browser):
    """Opens a view and logs in. The test fails if a script throws, or if the page requests another site."""
    context, faults = browser.new_context(), []
    context.set_default_timeout(90_000)
    context.on("request", lambda each: site.base in each.url or faults.append(each.url))

    def open_view(view, key="ключ"):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(f"{site.base}/#{view}")
        log_in(page, key)
        return page

    yield open_view
    context.close()
    assert faults == []


def log_in(page, key):
    page.get_by_label("API key").fill(key)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.locator("nav:visible, #login:visible")).to_be_visible()


def press(place, name):
    place.get_by_role("button", name=name, exact=True).first.click()


def test_dropped_recordings_are_all_followed_through_a_reload_each_under_its_name(visit):
    page = visit("transcribe")
    recordings = {"first.wav": media.sentence(media.FIRST), "second.wav": media.sentence(media.SECOND)}
    files = [(name, media.save(Path(name), audio).read_bytes()) for name, audio in recordings.items()]
    page.evaluate(
        DROP, [(name, base64.b64encode(data).decode()) for name, data in [*files, ("<b>.mp3", b"no")]]
    )
    expect(page.locator("#recordings li")).to_have_count(3)
    expect(page.locator("#recordings")).not_to_contain_text("sen", use_inner_text=True)
    page.reload()
    expect(page.locator("#recordings li", has_text="<b>.mp3")).to_contain_text("(bad_audio)")
    for name, word in (("first.wav", "market"), ("second.wav", "station")):
        press(page.locator("#recordings li", has_text=name), "Read")
        expect(page.locator("#transcript h2")).to_have_text(name)
        expect(page.locator("#transcript .segments")).to_contain_text(word)
    assert page.locator("b").count() == 0


def test_same_file_goes_again_with_other_options_and_is_read_beside_its_audio(visit, sample):
    page = visit("transcribe")
    page.locator("#unit").select_option("idle")
    page.locator("#files").set_input_files(sample)
    press(page.locator("#recordings"), "Cancel")
    expect(page.locator("#recordings")).to_contain_text("cancelled")
    page.locator("#unit").select_option("asr")
    page.locator("[name=speakers]").select_option("diarize")
    page.locator("#files").set_input_files(sample)
    expect(page.locator("#transcript .segment").first).to_contain_text("SPEAKER_00")
    page.locator("#transcript .segment button").last.click()
    expect(page.locator("#transcript .segment.playing")).to_contain_text("station")
    for format, mark in (
        ("txt", "weather"),
        ("srt", "-->"),
        ("vtt", "WEBVTT"),
        ("tsv", "\t"),
        ("json", '"segments"'),
    ):
        with page.expect_download() as saved:
            press(page.locator("#transcript"), format)
        assert saved.value.suggested_filename == f"{sample.stem}.{format}"
        assert mark in saved.value.path().read_text()


def test_text_is_spoken_and_the_microphone_is_transcribed(visit):
    page = visit("speak")
    page.get_by_label("Text").fill("...")
    press(page, "Speak")
    expect(page.locator("#speak-form .problem")).to_contain_text("nothing to say")
    page.get_by_label("Text").fill("Good morning to you.")
    page.locator("#voice").select_option("en_US-ljspeech-medium")
    press(page, "Speak")
    until(lambda: page.evaluate("document.querySelector('#speech audio')?.duration > 0.5"), 90)
    page.get_by_role("link", name="Dictate").click()
    press(page, "Start")
    expect(page.locator("#final")).to_contain_text("market")
    press(page, "Stop")
    expect(page.locator("#record")).to_have_text("Start")
    assert "weather" in words(page.inner_text("#final"))
    assert page.inner_text("#dictate-form .problem") == ""


def test_team_enrols_a_voice_and_sees_only_its_own(site, visit, sample):
    theirs = site.fleet.call("echo", 1)
    page = visit("voices", "team")
    page.get_by_label("Name").fill("<i>Ann/1")
    page.get_by_label("Recording", exact=True).set_input_files(sample)
    press(page, "Enrol")
    expect(page.locator("#voices")).to_contain_text("<i>Ann/1")
    press(page, "Remove")
    expect(page.locator("#voices")).to_have_text("None yet")
    page.get_by_role("link", name="Transcribe").click()
    page.locator("#files").set_input_files(sample)
    expect(page.locator("#transcript")).to_contain_text("market")
    page.get_by_role("link", name="Jobs").click()
    expect(page.locator("#jobs tr")).to_have_count(1)
    expect(page.locator("#jobs")).to_contain_text("succeeded")
    page.locator("#job-id").fill(theirs.id)
    press(page.locator("#filters"), "Open")
    expect(page.locator("#job-list .problem")).to_contain_text(theirs.id)
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#usage-key option")).to_have_text(["All", "team"])
    page.get_by_role("link", name="API").click()
    expect(page.locator("#routes")).to_contain_text("POST /v1/chat/completions")
    assert page.locator("a[href='#fleet'], #flower:visible").count() == 0


def test_operator_finds_an_old_failure_and_retries_and_cancels_with_the_selection_kept(site, visit, sample):
    failed, waiting = site.fleet.transcribe(b"no sound"), site.fleet.transcribe(sample, unit="idle")
    for job in [site.fleet.call("echo", number) for number in range(60)]:
        job.result(60)
    page = visit("jobs")
    page.get_by_label("State").select_option("failed")
    expect(page.locator("#jobs tr", has_text=failed.id[:8])).to_contain_text(failed.info().error.message)
    page.get_by_label("State").select_option("")
    page.locator("#job-unit").select_option("idle")
    row = page.locator("#jobs tr", has_text=waiting.id[:8])
    row.locator("code").click()
    assert site.run("jobs", "cancel", page.evaluate("getSelection().toString()")).returncode == 0
    expect(row).to_contain_text("cancelled")
    assert page.evaluate("getSelection().toString()") == waiting.id[:8]
    press(row, "Retry")
    expect(row).to_contain_text("queued")
    press(row, "Cancel")
    expect(row).to_contain_text("cancelled")
    expect(page.locator("#flower")).to_have_attribute("href", "https://flower.example")


def test_long_job_that_runs_is_not_counted_as_waiting(site):
    job = site.fleet.transcribe(media.save(Path("long.wav"), np.tile(media.speech(), 40)))
    until(lambda: job.info().progress > 0, 120)

    def sample_while_running():
        # A long job is briefly queued between its parts, so a sample counts only if the job ran on both sides of it.
        before, waiting, after = job.state, site.fleet.status().queues["asr"], job.state
        return [waiting] if before == after == "running" else None

    assert until(sample_while_running) == [0]
    assert job.cancel()


def test_old_data_looks_old_and_faults_are_put_in_words(site, visit):
    site.fleet.call("echo", 1).result(60)
    page = visit("fleet")
    expect(page.locator("#events")).to_contain_text("w1 loaded echo: needed")
    expect(page.locator("#queues")).to_contain_text("nobody")
    page.mouse.wheel(0, 2000)
    site.server.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#notice")).to_contain_text("The gateway doesn't answer. What you see is from")
        expect(page.locator("#notice")).to_be_in_viewport()
        expect(page.locator("#workers")).to_contain_text("state unknown")
    finally:
        site.server.send_signal(signal.SIGCONT)
    expect(page.locator("#notice")).to_be_hidden()
    page.route("**/v1/status", lambda route: route.fulfill(status=502, body="<html>Bad Gateway"))
    expect(page.locator("#notice")).to_contain_text("something in front of it gave status 502")


def test_key_with_curly_quotes_is_called_wrong_and_can_be_typed_again(visit):
    page = visit("transcribe", "“team”")
    page.reload()
    expect(page.locator("#login")).to_contain_text("That key is wrong. It has a character")
    log_in(page, "team")
    expect(page.locator("#summary")).to_have_text("Team team")


def test_every_view_fits_a_phone_with_controls_that_a_finger_can_hit(visit):
    page = visit("transcribe")
    page.set_viewport_size({"width": 360, "height": 740})
    heights = "(all) => all.map((each) => each.offsetHeight).filter(Boolean)"
    filled = {"Jobs": "#jobs code", "Fleet": ".bar", "Usage": "#usage .total", "API": "#routes li"}
    for view in page.locator("nav a").all_inner_texts():
        page.get_by_role("link", name=view, exact=True).click()
        expect(page.locator(filled.get(view, f"#{view.lower()}-view")).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, view
        assert min(page.eval_on_selector_all("button, input, select, nav a", heights)) >= 44, view
