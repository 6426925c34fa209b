"""`jobs`."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from speechfleet.cli.session import Session
from speechfleet.cli.speaking import save
from speechfleet.cli.terminal import (
    clock,
    emit,
    emit_table,
    exit_status,
    printable,
    say,
    tell_steps,
    tell_warnings,
)
from speechfleet.client import Job, render
from speechfleet.contract.errors import FleetError, FleetUnreachable
from speechfleet.contract.results import Generation, Result, Transcript
from speechfleet.contract.status import ENDED, JobInfo


def list_jobs(state: Any, unit: str | None, limit: int, *, as_json: bool) -> None:
    with Session("records") as session:
        found = session.jobs(state=state, unit=unit, limit=limit)
    if as_json:
        emit(f"[{','.join(job.model_dump_json(exclude={'result'}) for job in found)}]\n")
    elif found:
        rows = [("ID", "UNIT", "STATE", "PROGRESS", "CREATED", "ERROR")] + [
            (
                job.id,
                job.unit,
                job.state,
                f"{job.progress:.0%}",
                clock(job.created),
                job.error.code if job.error else "",
            )
            for job in found
        ]
        emit_table(rows)
    else:
        say("No jobs.")
    if len(found) == limit:
        say(f"These are the newest {limit:,}. For more, raise --limit or filter by --state or --unit.")


def change_jobs(job_ids: Sequence[str], change: Callable[[Job[Any]], None]) -> int:
    """Returns the exit status. One wrong id doesn't stop the others."""
    status = 0
    with Session("records") as session:
        for job_id in dict.fromkeys(map(str.strip, job_ids)):
            try:
                change(session.job(job_id))
            except FleetUnreachable:
                raise
            except FleetError as error:
                say(f"Error: {error}")
                status = max(status, exit_status(error))
    return status


def cancel(job: Job[Any]) -> None:
    say(f"Cancelled {job.id}." if job.cancel() else f"Job {job.id} had ended already: it is {job.state}.")


def cancel_all(unit: str | None) -> None:
    with Session("records") as session:
        count = session.transport.cancel_all(unit)
    say(f"Cancelled {count:,} job{'s' * (count != 1)}.")


def retry(job: Job[Any]) -> None:
    job.retry()
    emit(f"{job.id}\n")


def delete(job: Job[Any]) -> None:
    job.delete()
    say(f"Deleted {job.id}.")


def show_job(job_id: str, *, as_json: bool) -> None:
    with Session("records") as session:
        info = session.job(job_id.strip()).info()
    emit(info.model_dump_json() + "\n" if as_json else printable(_describe(info)))


def wait_for_job(job_id: str, timeout: float | None, out: Path | None, *, as_json: bool) -> None:
    with Session() as session:
        job = session.job(job_id.strip())
        try:
            result = session.wait(job, job.id, timeout)
        finally:
            if as_json and (info := job.info()).state in ENDED:
                emit(info.model_dump_json() + "\n")
        tell_warnings(result, job.id)
        if out:
            save(session.transport, job, out)
        elif not as_json:
            emit(_plainly(result))
            if isinstance(result, Transcript | Generation):
                tell_steps(result, job.id, to_stdout=True)


def _plainly(result: Result) -> str:
    if isinstance(result, Transcript):
        return render(result, "text")
    return (result.text if isinstance(result, Generation) else result.model_dump_json()) + "\n"


def _delays(info: JobInfo) -> str:
    """Why the job was in its queue for so long."""
    causes = [f"{seconds:.1f} s while its worker was {cause}" for cause, seconds in info.delays.items()]
    if info.started and (rest := info.timings.queue - sum(info.delays.values())) >= 1:
        causes.append(f"{rest:.1f} s behind other jobs, or for its worker to be free")
    return ", ".join(causes)


def _describe(info: JobInfo) -> str:
    rows: dict[str, object] = {"id": info.id, "task": info.task, "unit": info.unit, "priority": info.priority}
    rows |= {
        "key": info.owner,
        "then": ", ".join(info.steps) + (f" (at step {info.step})" if info.step and not info.result else ""),
        "state": info.state,
        "progress": f"{info.progress:.0%}",
        "doing": info.activity,
        "worker": info.worker,
    }
    for name, time in (("created", info.created), ("started", info.started), ("ended", info.ended)):
        rows[name] = clock(time)
    rows["timings"] = ", ".join(f"{stage} {seconds:.3f} s" for stage, seconds in info.timings)
    rows["waited"] = _delays(info)
    rows["metadata"] = info.metadata and json.dumps(info.metadata, ensure_ascii=False)
    rows["error"] = info.error and f"{info.error.code}: {info.error.message}"
    if result := info.result:
        rows["model"] = result["model"]
        rows["warnings"] = " ".join(warning["message"] for warning in result["warnings"])
        rows["result"] = (
            result["text"]
            if "text" in result
            else json.dumps(result.get("value", result), ensure_ascii=False)
        )
    return "".join(f"{name:<9} {value}\n" for name, value in rows.items() if value)
