"""What all the page's views share: signing in, old data, and fitting the screen."""

import signal
import socket
from typing import get_args

import pytest
from playwright.sync_api import expect

from rig import until
from rig.browser import LONG_TEAM, go_to, needs_chromium, press, send, sign_in, store_transcript
from rig.site import Site
from speechfleet.contract.requests import Redaction

pytestmark = needs_chromium
#: An element that each view shows only once it has its data.
FILLED = {
    "Transcribe": "#recordings strong",
    "Speak": "#speak-view:visible:has(optgroup)",
    "Dictate": "#record",
    "Voices": "#voices li",
    "Jobs": "#jobs code",
    "Usage": "#usage .total",
    "API": "#routes li",
}


def test_old_data_looks_old_and_faults_are_put_in_words(site, visit):
    site.fleet.call("echo", 1).result(60)
    page = visit("fleet")
    expect(page.locator("#events")).to_contain_text("w1 loaded echo: needed")
    expect(page.locator("#queues")).to_contain_text("nobody")
    page.mouse.wheel(0, 2000)
    site.gateway_process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#notice")).to_contain_text("The gateway doesn't answer. What you see is from")
        expect(page.locator("#notice")).to_be_in_viewport()
        expect(page.locator("#workers")).to_contain_text("state unknown")
    finally:
        site.gateway_process.send_signal(signal.SIGCONT)
    expect(page.locator("#notice")).to_be_hidden()
    page.route("**/v1/status", lambda route: route.fulfill(status=502, body="<html>Bad Gateway"))
    expect(page.locator("#notice")).to_contain_text("something in front of it gave status 502")


def test_view_that_is_opened_in_an_outage_fills_when_it_ends(site, visit, team):
    store_transcript(site, team, "call.wav", [("A", "Hello")])
    page = visit("dictate", team)
    for view, filled in FILLED.items():
        page.context.set_offline(True)
        go_to(page, view)
        expect(page.locator("#notice")).to_contain_text("The gateway doesn't answer.")
        if view == "Jobs":
            page.locator("#job-id").fill("abcd")
            press(page.locator("#filters"), "Open")
            expect(page.locator("#job-list > .problem")).to_have_text("The gateway doesn't answer.")
        page.context.set_offline(False)
        expect(page.locator(filled).first).to_be_visible()
        expect(page.get_by_text("doesn't answer")).to_have_count(0)
    assert page.locator("a[href='#fleet'], #flower:visible").count() == 0


def test_usage_follows_new_jobs_and_keeps_its_key_on_days_without_any(site, visit, team):
    store_transcript(site, team, "one.wav", [("A", "Hello")])
    page = visit("usage")
    page.locator("#usage-key").select_option(team)
    jobs = page.locator("#usage .total [data-label=Jobs]")
    expect(jobs).to_have_text("1")
    store_transcript(site, team, "two.wav", [("A", "Hello")])
    expect(jobs).to_have_text("2")
    page.get_by_label("To", exact=True).fill("2001-01-01")
    expect(page.locator("#usage")).to_have_text("Nothing on these days")
    page.get_by_label("To", exact=True).fill("")
    expect(jobs).to_have_text("2")
    expect(page.locator("#usage-key")).to_have_value(team)


def test_every_route_unit_and_kind_of_redaction_is_offered_with_words(site, visit):
    paths = site.http.get("/openapi.json", headers={"X-API-Key": "single"}).json()["paths"]
    assert [
        path for path, routes in paths.items() if not all("description" in each for each in routes.values())
    ] == []
    page = visit("api")
    expect(page.locator("#routes li", has_text="POST /v1/align")).to_contain_text("Time each word")
    units = page.locator("#job-unit option:not([value=''])").all_text_contents()
    assert "asr-fast: quickest, with more errors" in units
    kinds = {
        unit["kind"] for unit in site.http.get("/v1/models", headers={"X-API-Key": "single"}).json()["data"]
    }
    assert [unit for unit in units if unit.partition(": ")[2] in kinds] == []
    offered = page.eval_on_selector_all("[name=redact]", "(all) => all.map((each) => each.value)")
    assert sorted(offered) == sorted(get_args(Redaction))


def test_each_unit_has_its_own_colour(site, visit):
    site.fleet.call("echo", 1).result(60)
    page = visit("fleet", "admin")

    def with_twelve_units(route):
        status = route.fetch().json()
        worker = status["workers"][0]
        unit = {"bytes": 2**27, "idle_for": 0, "device": worker["device"]}
        worker["resident"] = [unit | {"unit": f"unit{number}"} for number in range(12)]
        route.fulfill(json=status)

    page.route("**/v1/status", with_twelve_units)
    expect(page.locator("#workers .slice")).to_have_count(13)
    colours = "(all) => all.map((each) => getComputedStyle(each).backgroundColor)"
    assert len(set(page.eval_on_selector_all("#workers .slice", colours))) == 13
    page.unroute_all(behavior="ignoreErrors")


@pytest.mark.slow
@pytest.mark.parametrize("is_port_taken", [False, True])
def test_page_of_up_needs_no_key_and_links_to_flower_unless_that_is_left_out(
    tmp_path, browser, is_port_taken
):
    with Site(tmp_path) as site:
        flower_port = int(site.env["FLOWER_PORT"])
        if is_port_taken:
            site.closing(socket.create_server(("127.0.0.1", flower_port)))
        site.start("up", log="up")
        base = f"http://127.0.0.1:{site.env['SPEECHFLEET_GATEWAY__PORT']}"
        until(lambda: f"The gateway is at {base}" in site.log("up"), 120)
        with browser.new_page() as page:
            page.goto(base)
            expect(page.locator("#recordings")).to_have_text("None yet")
            links = page.eval_on_selector_all("header a:visible", "(all) => all.map((each) => each.href)")
            assert links == ([] if is_port_taken else [f"http://127.0.0.1:{flower_port}/"])
            expect(page.get_by_text("Sign out")).to_be_hidden()


def test_key_with_curly_quotes_is_called_wrong_and_can_be_typed_again(visit):
    page = visit("transcribe", "“single”")
    page.reload()
    expect(page.locator("#login")).to_contain_text("That key is wrong. It has a character")
    sign_in(page, "single")
    expect(page.locator("#summary")).to_have_text("Team single")


@pytest.mark.parametrize(("width", "least_height"), [(360, 44), (768, 24)])
def test_every_view_fits_a_small_screen_with_controls_that_can_be_hit(site, visit, width, least_height):
    store_transcript(site, LONG_TEAM, f"{'long' * 30}.wav", [("A" * 100, "B" * 200)])
    failed = send(site, LONG_TEAM, "broken.wav")
    until(lambda: failed.state == "failed", 120)
    heights = "(all) => all.map((each) => each.offsetHeight).filter(Boolean)"
    right_edges = "(all) => all.map((each) => each.getBoundingClientRect().right)"
    team_page, admin_page = visit("transcribe", LONG_TEAM), visit("fleet")
    press(team_page.locator("#recordings"), "Read")
    expect(team_page.locator("#transcript .segment")).to_be_visible()
    admin_views = {"Fleet": ".bar", "Usage": FILLED["Usage"], "Jobs": FILLED["Jobs"]}
    for page, views in ((team_page, FILLED), (admin_page, admin_views)):
        page.set_viewport_size({"width": width, "height": 740})
        for view, filled in views.items():
            go_to(page, view)
            expect(page.locator(filled).first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") <= width, view
            assert max(page.eval_on_selector_all("button", right_edges)) <= width, view
            assert min(page.eval_on_selector_all("button, input, select, nav a", heights)) >= least_height, (
                view
            )
    assert admin_page.locator("#jobs p.failed").first.bounding_box()["width"] > 0.75 * width
