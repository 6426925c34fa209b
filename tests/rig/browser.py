"""What the page's tests do in the browser, as a user would."""

import base64
import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from rig import media, until
from speechfleet.store import keys

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
ADMIN_KEY = "ключ"
LONG_TEAM = "a-team-whose-name-is-far-longer-than-any-column-could-hold-it"
_DROP = """(target, files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, data] of files)
        dataTransfer.items.add(new File([Uint8Array.from(atob(data), (each) => each.charCodeAt(0))], name));
    target.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.locator("nav:visible, #login:visible")).to_be_visible()


def press(place, name):
    place.get_by_role("button", name=name, exact=True).first.click()


def go_to(page, view):
    page.get_by_role("link", name=view, exact=True).click()


def drop(place, files):
    """`files` has each file's bytes, by its name."""
    place.evaluate(_DROP, [(name, base64.b64encode(data).decode()) for name, data in files.items()])


def download(page, place, name):
    with page.expect_download() as saved:
        press(place, name)
    return saved.value


def wav_bytes(samples):
    return media.save(Path("bytes.wav"), samples).read_bytes()


def send(site, team, name, data=b"no sound", **fields):
    """Send a recording as a team's own program would. Returns its job."""
    headers = {"Authorization": f"Bearer {team}"}
    response = site.http.post("/v1/jobs", files={"file": (name, data)}, data=fields, headers=headers)
    assert response.status_code == 202, response.text
    return site.fleet.job(response.json()["id"])


def store_transcript(site, team, name, lines):
    """A job whose transcript is these pairs of a speaker and a text, with a word each second."""
    job = send(site, team, name, wav_bytes(media.silence(1)))
    job.result(120)
    segments, now = [], 0
    for speaker, text in lines:
        words = [
            {"word": word, "start": start, "end": start + 0.9, "speaker": speaker}
            for start, word in enumerate(text.split(), now)
        ]
        segments.append(
            {"start": now, "end": words[-1]["end"], "text": text, "speaker": speaker, "words": words}
        )
        now += len(words)
    result = {"text": " ".join(text for _, text in lines), "duration": now, "segments": segments}
    until(lambda: site.redis.hget(keys.record(job.id), "published"))
    site.redis.hset(keys.record(job.id), "result", json.dumps(result))
    return job
