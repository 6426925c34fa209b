"""Finding, cancelling and retrying jobs in the page."""

from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from rig import media, until
from rig.browser import needs_chromium, press, send
from speechfleet.store import keys

pytestmark = needs_chromium


def row(page, name):
    return page.locator("#jobs tr", has_text=name)


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def test_operator_finds_an_old_failure_and_retries_and_cancels_with_the_selection_kept(site, visit, sample):
    failed, waiting = site.fleet.transcribe(b"no sound"), site.fleet.transcribe(sample, unit="idle")
    for job in [site.fleet.call("echo", number) for number in range(60)]:
        job.result(60)
    page = visit("jobs")
    page.get_by_label("State").select_option("failed")
    expect(row(page, failed.id[:8])).to_contain_text(failed.info().error.message)
    page.get_by_label("State").select_option("")
    page.locator("#job-unit").select_option("idle")
    expect(row(page, failed.id[:8])).to_have_count(0)
    waiting_row = row(page, waiting.id[:8])
    expect(waiting_row.locator("strong")).to_have_text(sample.name)
    waiting_row.locator("code").click()
    assert site.run("jobs", "cancel", page.evaluate("getSelection().toString()")).returncode == 0
    expect(waiting_row).to_contain_text("cancelled")
    assert page.evaluate("getSelection().toString()") == waiting.id[:8]
    press(waiting_row, "Retry")
    expect(waiting_row).to_contain_text(f"Retried {sample.name}")
    press(waiting_row, "Cancel")
    expect(waiting_row).to_contain_text(f"Cancelled {sample.name}")


def test_second_click_on_cancel_hits_nothing(site, visit, team):
    jobs = [send(site, team, f"{number}.wav", unit="idle") for number in range(3)]
    page = visit("jobs", team)
    with page.expect_response("**/v1/jobs?state=queued*"):
        page.get_by_label("State").select_option("queued")
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    button(row(page, "2.wav"), "Cancel").dblclick()
    expect(row(page, "2.wav")).to_contain_text("Cancelled 2.wav")
    page.wait_for_event("response", lambda response: "state=queued" in response.url)
    page.mouse.down()
    page.mouse.up()
    page.mouse.move(0, 0)
    expect(row(page, "2.wav")).to_have_count(0)
    assert posts == [f"{site.base}/v1/jobs/{jobs[2].id}/cancel"]
    assert [job.cancel() for job in jobs] == [True, True, False]


def test_row_under_the_pointer_stays_put_when_a_job_comes_or_a_row_above_grows(site, visit, team):
    aimed_at, above = (send(site, team, name, unit="idle") for name in ("aimed.wav", "above.wav"))
    page = visit("jobs", team)
    expect(row(page, "above.wav")).to_contain_text("queued: no worker serves idle")
    cancel = button(row(page, "aimed.wav"), "Cancel")
    cancel.hover()
    place = cancel.bounding_box()
    new = send(site, team, "new.wav", unit="idle")
    site.redis.hset(keys.record(above.id), "activity", "waiting for something " * 30)
    expect(row(page, "above.wav")).to_contain_text("waiting for something")
    expect(page.locator("#new-jobs")).to_have_text("Show 1 new")
    assert cancel.bounding_box() == place
    page.mouse.move(0, 0)
    expect(page.locator("#jobs strong")).to_have_text(["new.wav", "above.wav", "aimed.wav"])
    assert all(job.cancel() for job in (aimed_at, above, new))


def test_refused_retry_says_why_in_its_row(site, visit):
    cancelled = send(site, "single", "cancelled.wav", unit="idle")
    assert cancelled.cancel()
    waiting = send(site, "single", "waiting.wav", unit="idle")
    page = visit("jobs", "single")
    press(row(page, "cancelled.wav"), "Retry")
    note = row(page, "cancelled.wav").get_by_role("status")
    expect(note).to_contain_text("Couldn't retry cancelled.wav")
    expect(note).to_contain_text("its quota of 1 unfinished jobs")
    expect(note).to_be_in_viewport()
    assert waiting.cancel()


def test_retried_job_took_only_the_time_since_its_retry(site, visit, team):
    job = send(site, team, "broken.wav")
    until(lambda: job.state == "failed", 120)
    job.retry()
    until(lambda: job.state == "failed", 120)
    info = job.info()
    assert info.created < info.retried < info.ended
    page = visit("jobs", team)
    took = row(page, "broken.wav").locator("[data-label=Took]")
    expect(took).to_have_text(f"{info.ended - info.retried:.1f} s")


def test_card_follows_its_job_after_an_unknown_id_and_can_be_closed(site, visit, team):
    theirs, ours = site.fleet.call("echo", 1), send(site, team, "ours.wav", unit="idle")
    page = visit("jobs", team)
    expect(page.locator("#jobs strong")).to_have_text(["ours.wav"])
    press(row(page, "ours.wav"), "Open")
    expect(page.locator("#job")).to_contain_text("queued")
    page.locator("#job-id").fill(theirs.id)
    press(page.locator("#filters"), "Open")
    expect(page.locator("#job-list > .problem")).to_contain_text(theirs.id)
    ours.cancel()
    expect(page.locator("#job")).to_contain_text("cancelled")
    press(page.locator("#job"), "Close")
    expect(page.locator("#job")).to_be_hidden()
    page.route("**/v1/jobs/*?result=false", lambda route: route.abort())
    press(row(page, "ours.wav"), "Open")
    expect(row(page, "ours.wav")).to_contain_text("Couldn't open ours.wav")


def test_team_with_a_quota_gets_a_failures_reason_without_a_listing_and_is_told_when_its_list_is_old(
    site, visit
):
    job = send(site, "metered", "broken.wav", unit="idle")
    page = visit("transcribe", "metered")
    # With the clock stopped, no listing is ever due unless the user asks for one.
    page.clock.set_fixed_time("2030-01-01")
    page.get_by_role("link", name="Jobs").click()
    expect(row(page, "broken.wav")).to_contain_text("queued")
    error = '{"code": "bad_audio", "message": "It is no audio."}'
    job.cancel()
    site.redis.hset(keys.record(job.id), mapping={"state": "failed", "error": error})
    expect(row(page, "broken.wav")).to_contain_text("failed: It is no audio.")
    site.redis.hset(keys.record(job.id), "state", "cancelled")

    until(lambda: site.http.get("/v1/config", headers={"X-API-Key": "metered"}).status_code == 429)
    page.get_by_label("State").select_option("queued")
    expect(page.locator("#notice")).to_contain_text("quota of 30 requests a minute")
    for _ in range(2):
        page.wait_for_event("response", lambda response: "readyz" in response.url)
    assert "What you see is from" in page.inner_text("#notice")


def test_long_job_that_runs_is_not_counted_as_waiting(site):
    job = site.fleet.transcribe(media.save(Path("long.wav"), np.tile(media.speech(), 40)))
    until(lambda: job.info().progress > 0, 120)

    def sample_while_running():
        # A long job is briefly queued between its parts, so a sample counts only if the job ran on both sides of it.
        before, waiting, after = job.state, site.fleet.status().queues["asr"], job.state
        return [waiting] if before == after == "running" else None

    assert until(sample_while_running) == [0]
    assert job.cancel()
