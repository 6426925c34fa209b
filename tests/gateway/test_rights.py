"""Every route and socket, with no key, a wrong one, the owner's, another team's, an admin's and one of `api_keys`."""

import hashlib
import json
import uuid

import httpx2
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from rig import until
from rig.site import UNITS, Site
from speechfleet.client import Fleet
from speechfleet.contract import FleetError, JobRefused
from speechfleet.contract.settings import GatewaySettings
from speechfleet.gateway.app import make_app

KEYS = (None, "wrong", "ours", "theirs", "ops", "released")
#: The status that each of `KEYS` gets from a route that is for everyone, any key, the owner, or an admin.
OPEN = (200,) * 6
ANY = (401, 401, 200, 200, 200, 200)
OWN = (401, 401, 200, 404, 200, 200)
ADMIN = (401, 401, 403, 403, 200, 200)
#: Not even an admin reaches a team's voice, since a voice's name is looked up among the caller's own.
OWN_VOICE = (401, 401, 200, 404, 404, 404)
CALL = {"json": {"task": "call", "unit": "echo"}}
FORM = {"files": {"file": b"no sound"}}


def answered_with(statuses, status):
    """The statuses of a route that answers a permitted request with `status` in place of 200."""
    return tuple(status if each == 200 else each for each in statuses)


#: Every route, with the statuses that `KEYS` get and the request to send. A new route needs a row here.
STATUSES = {
    **{
        f"GET {path}": (OPEN, {})
        for path in ("/", "/page.js", "/page.css", "/page/{name}", "/healthz", "/readyz")
    },
    **{f"HEAD {path}": (OPEN, {}) for path in ("/healthz", "/readyz")},
    **{f"{method} /openapi.json": (ANY, {}) for method in ("GET", "HEAD")},
    **{
        f"GET /v1/{path}": (ANY, {})
        for path in ("models", "audio/models", "audio/voices", "config", "usage", "jobs")
    },
    "GET /v1/models/{id}": (ANY, {}),
    "GET /v1/progress": (ANY, {"params": {"id": "x"}}),
    "POST /v1/audio/transcriptions": (answered_with(ANY, 400), FORM),
    "POST /v1/audio/translations": (answered_with(ANY, 400), FORM),
    "POST /v1/align": (answered_with(ANY, 400), FORM),
    "POST /v1/audio/speech": (ANY, {"json": {"input": "Hi"}}),
    "POST /v1/audio/voices": (answered_with(ANY, 400), FORM),
    "GET /v1/audio/voices/{name:path}": (OWN_VOICE, {}),
    "DELETE /v1/audio/voices/{name:path}": (OWN_VOICE, {}),
    "POST /v1/jobs": (answered_with(ANY, 202), CALL),
    "POST /v1/jobs/check": (ANY, CALL),
    "POST /v1/jobs/cancel": (ANY, {}),
    "GET /v1/jobs/{id}": (OWN, {}),
    "GET /v1/jobs/{id}/audio": (OWN, {}),
    "GET /v1/jobs/{id}/log": (OWN, {}),
    "GET /v1/jobs/{id}/sentences/{name}": (answered_with(OWN, 400), {}),
    "POST /v1/jobs/{id}/cancel": (OWN, {}),
    "POST /v1/jobs/{id}/retry": (answered_with(OWN, 400), {}),
    "POST /v1/jobs/{id}/edit": (answered_with(OWN, 400), {"json": {"replace": {"a": "b"}}}),
    "DELETE /v1/jobs/{id}": (OWN, {}),
    "PUT /v1/holds/{token}": (ANY, {"params": {"unit": "echo"}}),
    "DELETE /v1/holds/{token}": (ANY, {"params": {"unit": "echo"}}),
    "WS /v1/audio/stream": (answered_with(ANY, 101), {}),
    "WS /v1/realtime": (answered_with(ANY, 101), {}),
    "WS /v1/listen": (answered_with(ANY, 101), {}),
    **{f"POST {path}": (answered_with(ANY, 400), {}) for path in ("/v1/listen", "/asr", "/detect-language")},
    "POST /v1/chat/completions": (answered_with(ANY, 400), {"json": {}}),
    "GET /v1/status": (ADMIN, {}),
    "GET /metrics": (ADMIN, {}),
    "POST /model/unload": (ADMIN, {"json": {"unit": "echo"}}),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory, pocket):
    from rig.units import steady_voices

    tables = f"""{UNITS}
        [units.tts]
        model = "{steady_voices()}"
        [units.clone]
        model = "{pocket}"
        [residency]
        max_units = 0
        [gateway]
        api_keys = ["released"]
        keys.ours.key = "ours"
        keys.theirs.key_sha256 = "{hashlib.sha256(b"theirs").hexdigest()}"
        keys.ops = {{ key = "ops", admin = true }}
    """
    with Site(tmp_path_factory.mktemp("rights"), tables=tables) as site:
        site.worker()
        site.gateway()
        site.ours, site.theirs, site.ops = (
            site.closing(Fleet(gateway_url=site.base, api_key=key)) for key in ("ours", "theirs", "ops")
        )
        yield site


def send(site, key, method, path, **options):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    if method != "WS":
        return site.http.request(method, path, headers=headers, **options)
    try:
        with connect(f"ws://127.0.0.1:{site.port}{path}", additional_headers=headers):
            return httpx2.Response(101)
    except InvalidStatus as error:
        return httpx2.Response(error.response.status_code)


def test_table_has_every_route():
    def walk(routes):
        for route in routes:
            if inner := getattr(route, "original_router", None):
                yield from walk(inner.routes)
            else:
                yield from (f"{method} {route.path}" for method in getattr(route, "methods", ["WS"]))

    assert set(walk(make_app(None, GatewaySettings(), None).routes)) == STATUSES.keys()


@pytest.mark.parametrize("route", STATUSES)
def test_each_key_gets_its_status(site, sample, route):
    method, path = route.split()
    expected, options = STATUSES[route]
    found = {}
    if "{name:path}" in path:
        site.ours.voices.add("Cy", sample)
    # The owner goes last, since its request may remove the job or the voice.
    for key in sorted(KEYS, key=lambda key: key == "ours"):
        job = site.ours.speak("Hi") if path.startswith("/v1/jobs/{id}") else None
        if job:
            job.result(60)
        values = {
            "{id}": job.id if job else "asr",
            "{name:path}": "Cy",
            "{name}": "api.js" if path.startswith("/page") else "0" * 32,
            "{token}": "0" * 32,
        }
        filled = "/".join(values.get(step, step) for step in path.split("/"))
        reply = send(site, key, method, filled, **options)
        found[key] = reply.status_code
        if job and key == "theirs":
            other = str(uuid.uuid4())
            unknown = send(site, key, method, filled.replace(job.id, other))
            assert reply.text.replace(job.id, other) == unknown.text
            assert job.state == "succeeded"
            assert send(site, key, method, filled.replace(job.id, job.id[:8])).status_code == 404
    assert tuple(found[key] for key in KEYS) == expected


def test_lists_progress_cancelling_and_idempotency_keys_stay_within_a_team(site):
    payload = {"until": str(site.folder / "go")}
    ours, theirs = (each.call("echo", payload, idempotency_key="k") for each in (site.ours, site.theirs))
    assert ours.id == site.ours.call("echo", payload, idempotency_key="k").id != theirs.id
    until(lambda: ours.state == "running")
    for state in (None, "running", "queued", "succeeded"):
        assert {job.owner for job in site.theirs.jobs(state=state)} <= {"theirs"}
    assert {ours.id, theirs.id} <= {job.id for job in site.ops.jobs()} & {job.id for job in site.fleet.jobs()}
    seen = send(site, "theirs", "GET", "/v1/progress", params={"id": [ours.id, theirs.id]}).json()["jobs"]
    assert [each["state"] for each in seen] == [None, "queued"]
    assert send(site, "theirs", "GET", "/v1/jobs", params={"after": ours.id}).status_code == 404
    assert send(site, "theirs", "POST", "/v1/jobs/cancel").json() == {"cancelled": 1}
    claimed = send(site, "theirs", "POST", "/v1/jobs", json=CALL["json"] | {"nonce": ours.id}).json()
    assert claimed["id"] != ours.id
    assert claimed["owner"] == "theirs"
    assert ours.state == "running"
    (site.folder / "go").touch()
    assert send(site, "theirs", "GET", "/v1/models/echo").json()["workers"] == []


@pytest.mark.slow
def test_two_teams_voices_of_one_name_are_never_mixed_and_a_voice_with_no_owner_is_for_all(
    site, sample, tmp_path
):
    from rig import media

    other = media.save(tmp_path / "other.wav", media.speech()[: 3 * media.RATE])
    site.ours.voices.add("Ann", sample)
    with pytest.raises(JobRefused, match="unknown_voice") as caught:
        site.theirs.speak("Hi", voice="ann")
    assert "'Ann'" not in caught.value.message
    site.theirs.voices.add("ann", other)
    site.fleet.voices.add("Bo", sample)
    for team in (site.ours, site.theirs, site.ours):
        assert [team.speak("Hi", voice=name).result(120).voice.title() for name in ("ANN", "bo")] == [
            "Ann",
            "Bo",
        ]
    anns = [
        next(each for each in team.voices.list() if each.name.lower() == "ann")
        for team in (site.ours, site.theirs)
    ]
    assert [(each.owner, each.generation, len(each.derived)) for each in anns] == [
        ("ours", 1, 1),
        ("theirs", 1, 1),
    ]
    assert anns[0].seconds > anns[1].seconds
    assert anns[0].derived[0].url != anns[1].derived[0].url
    until(lambda: site.status_of("w1").speaker_cache.entries == 3)
    for change in (site.theirs.voices.remove, lambda name: site.theirs.voices.export(name, "bo.zip")):
        with pytest.raises(FleetError, match="forbidden"):
            change("Bo")
    site.theirs.voices.remove("Ann")
    site.ops.voices.remove("Bo")
    assert [each.name for each in site.ours.voices.list() if each.generation] == ["Ann"]


@pytest.mark.parametrize(
    "path",
    [
        "fleet/inputs/a/a.wav",
        "/fleet/inputs/a",
        "./fleet/a",
        "%66leet/a",
        "calls/../fleet/a",
        "FLEET/a",
        "calls/a.wav",
    ],
)
def test_no_key_names_stored_audio_even_under_an_input_root(site, path):
    from speechfleet.store.files.input_roots import is_within, may_be_within

    url = f"s3://audio/{path}"
    assert (is_within(url, ["s3://audio"]) and not may_be_within(url, "s3://audio/fleet")) == (
        path == "calls/a.wav"
    )


def test_no_key_names_anothers_upload_or_speech(site):
    spoken, failed = site.ours.speak("Hi"), site.ours.transcribe(b"no sound")
    spoken.result(60)
    upload = json.loads(site.redis.hget(f"speechfleet:job:{failed.id}", "order"))["upload"]
    stored = site.fleet.job(spoken.id).result().audio
    for url in (upload, stored, f"file://{stored}", f"{site.base}/v1/jobs/{spoken.id}/audio"):
        assert send(site, "theirs", "POST", "/v1/jobs", json={"audio": url}).status_code == 400
