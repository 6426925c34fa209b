"""A job's field has one name and one meaning, whichever way the job is sent."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import until
from rig.site import Site
from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.string_fields import JSON_FIELDS
from speechfleet.store.jobs.messages import read_message
from speechfleet.store.jobs.records import Records
from speechfleet.store.jobs.spec import JobSpec

THEN = {"then": [{"task": "generate", "unit": "llm", "prompt": "Say hello."}]}
FIELDS = {
    "transcribe": {"track": 2, "redact": ["card", "iban"], "channel_names": ["Ann", "Bo"], "scores": True},
    "align": {"track": 2},
    "diarize": {"track": 2},
    "speak": {"markup": "markdown", "pronunciations": {"Zyntriq": "zin trick"}, "words": True},
    "generate": {
        "messages": [{"role": "user", "content": "Hello"}],
        "stop": ["END"],
        "json_schema": {"type": "object"},
    },
}
#: The route that is specific to each task, and what that route calls the job's `text`.
ROUTES = {
    "transcribe": ("/v1/audio/transcriptions", None),
    "align": ("/v1/align", "text"),
    "speak": ("/v1/audio/speech", "input"),
    "generate": ("/v1/chat/completions", None),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A fleet with no worker, so that jobs stay as they were sent."""
    with Site(tmp_path_factory.mktemp("names")) as site:
        site.gateway()
        yield site


def as_text(name, value):
    if name in JSON_FIELDS or value is True:
        return json.dumps(value)
    return ",".join(value) if isinstance(value, list) else str(value)


def as_options(fields):
    options = {f"--{name.replace('_', '-')}": as_text(name, value) for name, value in fields.items()}
    return [option if text == "true" else f"{option}={text}" for option, text in options.items()]


def by_python(site, task, inputs, fields):
    getattr(site.fleet, task)(**inputs, **fields)


def by_command(site, task, inputs, fields):
    (site.folder / "text.txt").write_text(inputs.get("text", ""))
    given = [inputs["audio"]] if "audio" in inputs else []
    if "text" in inputs:
        given.append("--text-file=text.txt")
    assert site.run(task, *given, *as_options(fields), "--detach").returncode == 0


def run_batch(site, task, cells, options):
    cells = {"unit": REQUESTS[f"speechfleet.{task}"].default_unit, **cells}
    with (site.folder / "rows.csv").open("w") as file:
        csv.writer(file).writerows([cells, cells.values()])
    site.run("batch", "rows.csv", f"--out={task}-{len(options)}", *options)


def by_manifest(site, task, inputs, fields):
    run_batch(site, task, inputs | {name: as_text(name, value) for name, value in fields.items()}, [])


def by_batch_options(site, task, inputs, fields):
    run_batch(site, task, inputs or {"prompt": ""}, as_options(fields))


def post(site, route, fields):
    if not (audio := fields.pop("audio", None)):
        return site.http.post(route, json=fields)
    with open(audio, "rb") as file:  # noqa: PTH123
        form = {name: as_text(name, value) for name, value in fields.items()}
        return site.http.post(route, data=form, files={"file": file})


def by_jobs_route(site, task, inputs, fields):
    assert post(site, "/v1/jobs", {"task": task, **inputs, **fields}).status_code == 202


def by_own_route(site, task, inputs, fields):
    route, text = ROUTES[task]
    post(site, route, {text if name == "text" else name: value for name, value in inputs.items()} | fields)


def inputs_of(task, sample):
    given = {"audio": str(sample), "text": "Hello"}
    return {name: given[name] for name in given.keys() & REQUESTS[f"speechfleet.{task}"].model_fields.keys()}


def assert_has_fields(spec, task, inputs):
    kind, fields = REQUESTS[f"speechfleet.{task}"], FIELDS[task] | THEN
    got, wanted = (
        kind.parse(each).model_dump(include=set(fields), exclude_defaults=True)
        for each in (spec.fields, inputs | fields)
    )
    assert spec.task == kind.task
    assert got.keys() == fields.keys()
    assert got == wanted


@pytest.mark.parametrize(
    ("way", "task"),
    [
        *(
            (way, task)
            for way in (by_python, by_command, by_manifest, by_batch_options, by_jobs_route)
            for task in FIELDS
        ),
        *((by_own_route, task) for task in ROUTES),
    ],
)
def test_fields_reach_the_job_under_their_own_names(site, sample, way, task):
    inputs = inputs_of(task, sample)
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(way, site, task, inputs, FIELDS[task] | THEN)
        until(lambda: sending.done() or site.fleet.jobs(state="queued"))
        (job,) = site.fleet.jobs(state="queued") or sending.result() or ()
        spec = Records(site.redis).get(job.id).spec
        site.fleet.job(job.id).cancel()
        sending.result()
    assert_has_fields(spec, task, inputs)


@pytest.mark.parametrize("task", FIELDS)
def test_bare_celery_message_has_the_same_names(site, sample, task):
    inputs = inputs_of(task, sample)
    site.producer().send_task(f"speechfleet.{task}", kwargs=inputs | FIELDS[task] | THEN, queue="unit.bare")
    spec = JobSpec.from_message(read_message(site.redis.rpop("unit.bare")), ("bare", "normal"))
    assert_has_fields(spec, task, inputs)
