"""A producer for the chaos run. Killed at any point and started again, it goes on where it was."""

import json
import sys
import time
from pathlib import Path

from speechfleet.client import Fleet
from speechfleet.contract import FleetUnreachable

if __name__ == "__main__":
    plan, accepted = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    with Fleet() as fleet, accepted.open("a", buffering=1) as notes:
        for job in plan[len(accepted.read_text().splitlines()) :]:
            options = {"idempotency_key": job["key"], "priority": job["priority"]}
            options |= {"link": {"task": "mine.done"}, "link_error": {"task": "mine.failed"}}
            while True:
                try:
                    if "audio" in job:
                        sent = fleet.transcribe(job["audio"], language="en", **options)
                    else:
                        sent = fleet.call(job["unit"], job["payload"], **options)
                    break
                except FleetUnreachable:
                    time.sleep(0.2)
            notes.write(f"{job['key']} {sent.id}\n")
            time.sleep(0.12)
