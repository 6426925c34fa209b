"""Speaking, dictating and enrolling voices in the page."""

from playwright.sync_api import expect

from rig import media, words
from rig.browser import download, drop, go_to, needs_chromium, press, wav_bytes
from speechfleet.store import keys

pytestmark = needs_chromium


def enrol(page, name, sample):
    page.get_by_label("Name", exact=True).fill(name)
    drop(page.locator("#enrol h2"), {"clip.wav": sample.read_bytes()})
    press(page, "Enrol")


def test_speech_outlives_a_reload_and_is_saved_under_its_first_words(visit, team):
    page = visit("speak", team)
    text = page.get_by_label("Text", exact=True)
    text.fill("...")
    press(page, "Speak")
    expect(page.locator("#speak-form .problem")).to_contain_text("The text has no letter or digit")
    text.fill("Good morning / to you.")
    page.locator("#voice").select_option(label="en_US-ljspeech-medium: American English")
    press(page, "Speak")
    expect(page.locator("#speech h2")).to_be_visible()
    page.reload()
    expect(page.locator("#speech audio")).to_be_visible()
    assert page.evaluate("document.querySelector('#speech audio').duration") > 0.5
    assert download(page, page.locator("#speech"), "mp3").suggested_filename == "Good morning to you.mp3"
    expect(text).to_have_value("Good morning / to you.")


def test_dictated_text_outlives_a_reload_and_is_copied_saved_and_cleared(visit, team):
    page = visit("dictate", team)
    press(page, "Start")
    expect(page.locator("#final")).to_contain_text("market")
    go_to(page, "Usage")
    expect(page.get_by_text("The microphone is on")).to_be_in_viewport()
    press(page, "Turn it off")
    expect(page.get_by_text("The microphone is on")).to_be_hidden()
    go_to(page, "Dictate")
    expect(page.get_by_role("button", name="Start")).to_be_enabled()
    assert page.inner_text("#dictate-form .problem") == ""
    said = page.inner_text("#dictated").strip()
    assert "weather" in words(said)
    page.reload()
    press(page, "Copy")
    expect(page.locator("#text-note")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == said
    assert download(page, page, "Save").path().read_text() == f"{said}\n"
    press(page, "Clear")
    page.reload()
    expect(page.get_by_role("button", name="Copy")).to_be_disabled()


def test_dictation_says_why_it_waits_and_loses_nothing(visit, team):
    page = visit("dictate", team)
    page.clock.install()
    page.locator("#live-unit").select_option("idle")
    press(page, "Start")
    expect(page.locator("#listening")).to_contain_text("the text is late: no worker serves idle")
    press(page, "Stop")
    expect(page.locator("#listening")).to_contain_text("Waiting for the last words: no worker serves idle")
    page.clock.fast_forward("10:00")
    go_to(page, "Transcribe")
    expect(page.locator("#recordings")).to_have_text("None yet")  # The waiting utterance is no recording.
    go_to(page, "Dictate")
    press(page, "Stop waiting")
    expect(page.locator("#dictate-form .problem")).to_contain_text("You stopped waiting")
    page.locator("#live-unit").select_option("asr-fast")
    press(page, "Send the last words again")
    expect(page.locator("#final")).to_contain_text("weather")
    expect(page.get_by_role("button", name="Start")).to_be_enabled()


def test_enrolled_voice_names_its_speaker_unless_it_is_unticked(visit, team, sample):
    page = visit("voices", team)
    enrol(page, "<i>Ann/1", sample)
    expect(page.locator("#voices strong")).to_have_text("<i>Ann/1")
    go_to(page, "Transcribe")
    expect(page.locator("#recordings")).to_have_text("None yet")
    page.locator("[name=speakers]").select_option("diarize")
    page.locator("#files").set_input_files(sample)
    expect(page.locator("#transcript .speaker").first).to_have_text("<i>Ann/1")
    page.get_by_label("<i>Ann/1").uncheck()
    drop(page.locator("body"), {"again.wav": wav_bytes(media.speech())})
    expect(page.locator("#transcript .speaker").first).to_have_text("SPEAKER_00")


def test_enrolled_voices_are_not_sent_while_names_are_redacted(site, visit, team, sample):
    page = visit("voices", team)
    enrol(page, "Ann", sample)
    expect(page.locator("#voices strong")).to_have_text("Ann")
    go_to(page, "Transcribe")
    page.locator("#unit").select_option("idle")
    page.locator("[name=speakers]").select_option("diarize")
    expect(page.get_by_label("Ann", exact=True)).to_be_checked()
    page.get_by_text("Redaction is off").click()
    page.get_by_label("All personal data").check()
    expect(page.get_by_label("Ann", exact=True)).to_be_hidden()
    with page.expect_response(f"{site.base}/v1/jobs") as accepted:
        page.locator("#files").set_input_files(sample)
    job = site.fleet.job(accepted.value.json()["id"])
    sent = site.redis.hget(keys.record(job.id), "order")
    assert '"all"' in sent
    assert "Ann" not in sent
    assert job.cancel()


def test_same_name_in_another_spelling_asks_first_and_any_name_can_be_removed(visit, team, sample):
    page = visit("voices", team)
    for name in ("Ann Strauß", ".."):
        enrol(page, name, sample)
        expect(page.locator("#enrol-note")).to_have_text(f"Enrolled {name}.")
    page.answer = False
    with page.expect_event("dialog"):
        enrol(page, "ａnn  STRAUSS\u200b", sample)
    expect(page.get_by_role("button", name="Enrol")).to_be_enabled()
    assert page.questions == ["Replace the voice Ann Strauß?"]
    page.answer = True
    press(page.locator("#voices li", has_text=".."), "Remove")
    expect(page.locator("#voices strong")).to_have_text(["Ann Strauß"])
