"""Hiding the fleet's storage from callers. A storage URL is of no use to them, and may hold a login."""

import json
from typing import Any
from urllib.parse import quote

from speechfleet.contract.results import Result
from speechfleet.contract.status import JobInfo
from speechfleet.contract.urls import without_secrets
from speechfleet.contract.voices import VoiceInfo
from speechfleet.store.jobs.output_log import LogPage


def hide_in_result(result: Result | dict[str, Any], job_id: str) -> None:
    """Replace the storage URL of any audio, in a result and in its steps, with the route that serves the audio."""
    fields = result if isinstance(result, dict) else vars(result)
    if fields.get("audio"):
        fields["audio"] = f"/v1/jobs/{quote(job_id, safe='')}/audio"
    for step in fields.get("then", ()):
        hide_in_result(step, job_id)


def hide_in_log(page: LogPage) -> None:
    """Shorten each spoken sentence's URL to its file name, which `/v1/jobs/{id}/sentences/{name}` takes."""
    for _, entry in page.entries:
        if '"url":' not in entry.get("segments", ""):
            continue
        outputs = json.loads(entry["segments"])
        for output in outputs:
            if "url" in output:
                output["url"] = output["url"].rpartition("/")[2]
        entry["segments"] = json.dumps(outputs)


def public_record(info: JobInfo) -> dict[str, Any]:
    """A job's record, as a route or a webhook may show it."""
    record = info.model_dump()
    if record["result"]:
        hide_in_result(record["result"], info.id)
    return record


def public_voice(voice: VoiceInfo) -> dict[str, Any]:
    """A voice's details, with any login and query removed from the URLs of its derived files."""
    for derived in voice.derived:
        derived.url = without_secrets(derived.url)
    return voice.model_dump()
