"""A producer for the chaos test. If it is killed and started again, it resumes after its last accepted job."""

import json
import os
import sys
import time
from pathlib import Path

import httpx2

from speechfleet.client import Fleet
from speechfleet.contract import FleetUnreachable


def send(fleet, team, http, job):
    """Send a job and return its id: by HTTP if it has a webhook, by the team's key, or else to Redis with callbacks."""
    options = {"idempotency_key": job["key"], "priority": job["priority"]}
    if "webhook" in job:
        spec = {"task": job["task"], "webhook": job["webhook"]} | options | job["fields"]
        return http.post("/v1/jobs", json=spec).raise_for_status().json()["id"]
    if job["by_team"]:
        return getattr(team, job["task"])(**job["fields"], **options).id
    options |= {"link": {"task": "mine.done"}, "link_error": {"task": "mine.failed"}}
    return getattr(fleet, job["task"])(**job["fields"], **options).id


if __name__ == "__main__":
    plan = json.loads(Path(sys.argv[1]).read_text())
    accepted = Path(sys.argv[2])
    url = f"http://127.0.0.1:{os.environ['SPEECHFLEET_GATEWAY__PORT']}"
    http = httpx2.Client(base_url=url, headers={"X-API-Key": "posting"})
    with (
        Fleet() as fleet,
        Fleet(gateway_url=url, api_key="team") as team,
        accepted.open("a", buffering=1) as file,
    ):
        for job in plan[len(accepted.read_text().splitlines()) :]:
            while True:
                try:
                    job_id = send(fleet, team, http, job)
                    break
                except (FleetUnreachable, httpx2.HTTPError):
                    time.sleep(0.2)
            file.write(f"{job['key']} {job_id}\n")
            time.sleep(0.12)
