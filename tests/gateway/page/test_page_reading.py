"""Sending recordings in the page, and reading and correcting their transcripts."""

import json

import pytest
from playwright.sync_api import expect

from rig import media, talk
from rig.browser import (
    LONG_TEAM,
    download,
    drop,
    go_to,
    needs_chromium,
    press,
    send,
    sign_in,
    store_transcript,
    wav_bytes,
)

pytestmark = needs_chromium
TALK = [
    ("SPEAKER_00", "Good morning, is that the café in Mill Street?"),
    ("SPEAKER_01", "Yes, this is Jon from the <b>cafe</b> speaking."),
    ("SPEAKER_00", "Thank you, Jon. Is Jonas in?"),
]
POSITION = "document.querySelector('#transcript audio').currentTime"
KEPT_RECORDINGS = """() => new Promise((resolve) => {
    indexedDB.open("speechfleet").onsuccess = ({ target }) => {
        const counting = target.result.transaction("recordings").objectStore("recordings").count();
        counting.onsuccess = () => resolve(counting.result);
    };
})"""


def row(page, name):
    return page.locator("#recordings li", has_text=name)


def word(page, text):
    return page.locator("#transcript .words").get_by_text(text, exact=True).first


def read(page, name):
    press(row(page, name), "Read")
    expect(page.locator("#transcript h2")).to_have_text(name)
    expect(page.locator("#transcript .segment").first).to_be_visible()
    return page.locator("#transcript")


def listen_to_silence(page, seconds):
    """Choose a recording for the open transcript. It plays so slowly that the position stays where a test puts it."""
    file = {"name": "talk.wav", "mimeType": "audio/wav", "buffer": wav_bytes(media.silence(seconds))}
    page.locator("#transcript input[type=file]").set_input_files(file)
    expect(page.locator("#transcript audio")).to_be_visible()
    page.evaluate("document.querySelector('#transcript audio').playbackRate = 0")


@pytest.fixture
def reading(site, team, visit):
    """A tab in which a team reads TALK, and its job."""
    job = store_transcript(site, team, "talk.wav", TALK)
    page = visit("transcribe", team)
    read(page, "talk.wav")
    return page, job


def test_each_finished_recording_opens_and_a_new_tab_finds_them_with_their_audio(visit, team):
    page = visit("transcribe", team)
    drop(page.locator("body"), {"first.wav": wav_bytes(media.sentence(media.FIRST)), "<b>.mp3": b"no"})
    expect(page.locator("#transcript .segments")).to_contain_text("market")
    drop(page.locator("#drop"), {"second.wav": wav_bytes(media.sentence(media.SECOND))})
    expect(page.locator("#transcript .segments")).to_contain_text("station")
    expect(page.locator("#recordings [aria-current] strong")).to_have_text("second.wav")
    for format, mark in {"txt": "station", "md": "**[", "srt": "-->", "vtt": "WEBVTT", "tsv": "\t"}.items():
        saved = download(page, page.locator("#transcript"), format)
        assert saved.suggested_filename == f"second.{format}"
        assert mark in saved.path().read_text()
    page.reload()
    expect(page.locator("#transcript h2")).to_have_text("second.wav")

    other = visit("transcribe", team)
    expect(other.locator("#recordings strong")).to_have_text(["second.wav", "<b>.mp3", "first.wav"])
    expect(row(other, "<b>.mp3")).to_contain_text("failed: <b>.mp3 is not audio")
    expect(read(other, "first.wav").locator("audio")).to_be_visible()
    other.locator("#transcript .words span").last.click()
    expect(other.locator("#transcript .words span").last).to_have_attribute("aria-current", "true")
    press(row(other, "<b>.mp3"), "Delete")
    expect(row(other, "<b>.mp3")).to_contain_text("Deleted <b>.mp3")
    expect(page.locator("#recordings strong")).to_have_text(["second.wav", "first.wav"])
    assert other.locator("b").count() == 0


def test_click_or_key_plays_from_a_word_and_the_mark_follows_the_audio(reading):
    page, _ = reading
    marked = page.locator("#transcript .words [aria-current]")
    listen_to_silence(page, 23)
    word(page, "Mill").click()
    expect(marked).to_have_text("Mill")
    assert page.evaluate(POSITION) == 7
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(marked).to_have_text("Yes,")
    page.keyboard.press("ArrowRight")
    expect(marked).to_have_text("the")
    page.evaluate("document.querySelector('#transcript audio').playbackRate = 8")
    expect(marked).to_have_text("in?")


def test_recording_of_another_length_is_pointed_out(reading):
    page, _ = reading
    listen_to_silence(page, 3)
    expect(page.locator("#transcript .caption")).to_contain_text("lasts 00:03, and this transcript 00:23")


def test_corrections_reach_the_downloads(reading):
    page, job = reading
    card = page.locator("#transcript")
    page.get_by_label("Search the text").fill("CAFE")
    expect(card.locator(".match")).to_have_text(["café", "<b>cafe</b>"])
    page.keyboard.press("Enter")
    expect(card.locator(".count")).to_have_text("2 of 2")
    page.get_by_label("Search the text").fill("ona")
    press(card, "Replace")
    page.get_by_label("Replace with").fill("John")
    press(card, "Replace all")
    expect(card).to_contain_text("Nothing was replaced.")
    page.get_by_label("Search the text").fill("jon")
    press(card, "Replace all")
    expect(card.locator(".words").last).to_have_text("Thank you, John. Is Jonas in?")

    press(card, "SPEAKER_00")
    page.keyboard.type("<i>Ann\n")
    expect(card.locator(".speaker")).to_have_text(["<i>Ann", "SPEAKER_01", "<i>Ann"])
    word(page, "Mill").dblclick()
    page.keyboard.type("Hill\n")
    expect(card.locator(".segment").first).to_be_focused()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("e")
    page.get_by_label("Corrected text").fill("")
    page.keyboard.press("Enter")
    expect(card.locator(".segment")).to_have_count(2)

    text = "Good morning, is that the café in Hill Street? Thank you, John. Is Jonas in?"
    assert download(page, card, "txt").path().read_text() == f"<i>Ann: {text}\n"
    assert json.loads(download(page, card, "json").path().read_text())["text"] == job.result().text == text
    assert page.questions == ["Delete this line?"]
    assert page.locator("b, i").count() == 0


def test_correction_lands_on_its_own_line_and_overwrites_no_other_in_silence(reading):
    page, job = reading
    word(page, "Jonas").dblclick()
    page.keyboard.type("Mary")
    job.edit(segments={0: "", 2: "Thanks, Jon. Is Jonas in?"})
    page.keyboard.press("Enter")
    expect(page.locator("#transcript .segment .problem")).to_contain_text("changed to “Thanks, Jon.")
    page.answer = False
    press(page.locator("#transcript"), "Close")
    press(page.locator("#transcript"), "Save")
    expect(page.locator("#transcript .words:visible").last).to_have_text("Thank you, Jon. Is Mary in?")
    assert [each.text for each in job.result().segments] == [TALK[1][1], "Thank you, Jon. Is Mary in?"]


def test_three_hours_are_searched_and_corrected_without_redrawing_the_rest(site, team, visit):
    lines = [(f"S{number % 3}", f"This is line {number} of the long talk.") for number in range(1350)]
    store_transcript(site, team, "long.wav", lines)
    page = visit("transcribe", team)
    card = read(page, "long.wav")
    first_word = card.locator(".words span").first.element_handle()
    page.get_by_label("Search the text").fill("talk. this is line 1349")
    expect(card.locator(".current").last).to_be_in_viewport()
    card.locator(".current").last.dblclick()
    page.keyboard.type("last\n")
    expect(card.locator(".words").last).to_have_text("This is line last of the long talk.")
    assert first_word.evaluate("(word) => word.isConnected")
    assert card.locator(".segments [tabindex='0']").count() == 1


def test_redacted_job_plays_only_its_redacted_copy(visit, team):
    call = talk.line(talk.WOMAN, "My email address is jane at example dot com. Thank you.")
    page = visit("transcribe", team)
    page.get_by_text("Redaction is off").click()
    for label in ("Names *", "Addresses *", "Birth dates *", "Passwords, PINs *", "All personal data *"):
        expect(page.get_by_label(label, exact=True)).to_be_visible()
    page.get_by_label("Email addresses").check()
    page.get_by_label("Redacted copy of the audio").select_option("beep")
    page.route("**/audio", lambda route: route.abort())
    drop(page.locator("body"), {"call.wav": wav_bytes(call)})
    card = page.locator("#transcript")
    expect(card.locator(".segments")).to_contain_text("[EMAIL]")
    expect(card.locator(".caption")).to_contain_text("The audio wasn't loaded.")
    expect(card.locator("audio")).to_be_hidden()
    page.unroute("**/audio")
    press(card, "Try again")
    expect(card.locator(".caption")).to_have_text("The redacted copy")
    saved = download(page, card, "redacted wav")
    assert saved.suggested_filename == "call.redacted.wav"
    assert saved.path().read_bytes() != wav_bytes(call)
    assert page.evaluate(KEPT_RECORDINGS) == 0


def test_refused_file_is_explained_and_can_be_sent_again_or_dismissed(visit, team):
    page = visit("transcribe", team)
    page.get_by_text("More options").click()
    page.get_by_label("Number of speakers").fill("1000")
    page.locator("#unit").select_option("idle")
    drop(page.locator("body"), {"one.wav": b"1", "two.wav": b"2"})
    expect(row(page, "two.wav")).to_contain_text("The number of speakers should be at most 100.")
    press(row(page, "two.wav"), "Dismiss")
    page.get_by_label("Number of speakers").fill("")
    press(row(page, "one.wav"), "Send again")
    expect(page.locator("#recordings li")).to_have_count(1)
    expect(row(page, "one.wav")).to_contain_text("queued")
    press(row(page, "one.wav"), "Cancel")
    expect(row(page, "one.wav")).to_contain_text("Cancelled one.wav")


def test_signing_out_leaves_nothing_for_the_next_team(site, visit, team):
    page, other_tab = visit("transcribe", team), visit("speak", team)
    other_tab.get_by_label("Text", exact=True).fill("A secret")
    drop(page.locator("body"), {"ours.wav": wav_bytes(media.sentence(media.FIRST))})
    expect(page.locator("#transcript audio")).to_be_visible()
    assert page.evaluate(KEPT_RECORDINGS) == 1
    press(page, "Sign out")
    for tab in (page, other_tab):
        expect(tab.get_by_label("API key")).to_be_visible()
        assert tab.evaluate("sessionStorage.length + localStorage.length") == 0
    assert page.evaluate(KEPT_RECORDINGS) == 0
    send(site, LONG_TEAM, "theirs.wav")
    sign_in(page, LONG_TEAM)
    expect(row(page, "theirs.wav")).to_be_visible()
    go_to(page, "Jobs")
    expect(page.locator("#jobs")).to_contain_text("theirs.wav")
    expect(page.locator("body")).not_to_contain_text("ours.wav")
