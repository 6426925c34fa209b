"""`jobs`."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from speechfleet.cli.session import Session
from speechfleet.cli.speak import save_audio
from speechfleet.cli.terminal import (
    count_of,
    emit,
    emit_json_list,
    emit_table,
    exit_status,
    format_time,
    print_steps,
    print_warnings,
    printable,
    say,
)
from speechfleet.client import Job, render
from speechfleet.contract.errors import FleetError, FleetUnreachable
from speechfleet.contract.results import Generation, Result, Transcript
from speechfleet.contract.status import ENDED, JobInfo


def list_jobs(state: Any, unit: str | None, limit: int, *, as_json: bool) -> None:
    with Session("records") as session:
        found = session.jobs(state=state, unit=unit, limit=limit)
    if as_json:
        emit_json_list(found, exclude={"result"})
    elif found:
        rows = [("ID", "UNIT", "STATE", "PROGRESS", "CREATED", "ERROR", "FILE")] + [
            (
                job.id,
                job.unit,
                job.state,
                f"{job.progress:.0%}",
                format_time(job.created),
                job.error.code if job.error else "",
                job.file or "",
            )
            for job in found
        ]
        emit_table(rows)
    else:
        say("No jobs.")
    if len(found) == limit:
        say(f"These are the newest {limit:,}. For more, raise --limit or filter by --state or --unit.")


def change_jobs(job_ids: Sequence[str], change: Callable[[Job[Any]], None]) -> int:
    """Apply `change` to each job, and return the exit status. An error for one id doesn't stop the others."""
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
    say(f"Cancelled {count_of(count, 'job')}.")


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
            with session.result_so_far(job, job.id, timeout) as result:
                print_warnings(result, job.id)
                if out:
                    save_audio(session.transport, job, result, out)
                elif not as_json:
                    emit(_as_text(result))
                    if isinstance(result, Transcript | Generation):
                        print_steps(result, job.id, to_stdout=True)
        finally:
            if as_json and (info := job.info()).state in ENDED:
                emit(info.model_dump_json() + "\n")


def _as_text(result: Result) -> str:
    if isinstance(result, Transcript):
        return render(result, "text")
    if isinstance(result, Generation):
        return result.text + "\n"
    return result.model_dump_json() + "\n"


def _delays(info: JobInfo) -> str:
    """What the job's time in its queue was spent waiting for, with the seconds for each cause."""
    causes = [f"{seconds:.1f} s while its worker was {cause}" for cause, seconds in info.delays.items()]
    rest = info.timings.queue - sum(info.delays.values())
    if info.started and rest >= 1:
        causes.append(f"{rest:.1f} s behind other jobs, or for its worker to be free")
    return ", ".join(causes)


def _describe(info: JobInfo) -> str:
    steps = ", ".join(info.steps)
    if info.step and info.state != "succeeded":
        steps += f" (at step {info.step})"
    rows: dict[str, object] = {
        "id": info.id,
        "task": info.task,
        "file": info.file,
        "unit": info.unit,
        "priority": info.priority,
        "key": info.owner,
        "then": steps,
        "state": info.state,
        "progress": f"{info.progress:.0%}",
        "doing": info.activity,
        "worker": info.worker,
        "created": format_time(info.created),
        "started": format_time(info.started),
        "ended": format_time(info.ended),
        "timings": ", ".join(f"{stage} {seconds:.3f} s" for stage, seconds in info.timings),
        "waited": _delays(info),
        "metadata": json.dumps(info.metadata, ensure_ascii=False) if info.metadata else None,
        "error": f"{info.error.code}: {info.error.message}" if info.error else None,
    }
    if result := info.result:
        rows["model"] = result["model"]
        rows["warnings"] = " ".join(warning["message"] for warning in result["warnings"])
        rows["result"] = (
            result["text"]
            if "text" in result
            else json.dumps(result.get("value", result), ensure_ascii=False)
        )
    return "".join(f"{name:<9} {value}\n" for name, value in rows.items() if value)
