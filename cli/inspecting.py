"""`jobs`."""

import json
from datetime import datetime

from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit
from speechfleet.cli.transcribing import tell_warnings
from speechfleet.client import render
from speechfleet.contract.results import Transcript
from speechfleet.contract.status import ENDED, JobInfo


def show_job(job_id: str, *, as_json: bool) -> None:
    with Session("records") as session:
        info = session.job(job_id.strip()).info()
    emit(info.model_dump_json() + "\n" if as_json else _describe(info))


def wait_for_job(job_id: str, timeout: float | None, *, as_json: bool) -> None:
    with Session() as session:
        job = session.job(job_id.strip())
        try:
            result = session.wait(job, job.id, timeout)
        finally:
            if as_json and (info := job.info()).state in ENDED:
                emit(info.model_dump_json() + "\n")
        if isinstance(result, Transcript):
            tell_warnings(result, job.id)
        if not as_json:
            emit(
                render(result, "text") if isinstance(result, Transcript) else result.model_dump_json() + "\n"
            )


def _describe(info: JobInfo) -> str:
    rows: dict[str, object] = {"id": info.id, "task": info.task, "unit": info.unit, "priority": info.priority}
    rows |= {
        "state": info.state,
        "progress": f"{info.progress:.0%}",
        "doing": info.activity,
        "worker": info.worker,
    }
    for name, time in (("created", info.created), ("started", info.started), ("ended", info.ended)):
        rows[name] = time and datetime.fromtimestamp(time).isoformat(" ", "seconds")
    rows["timings"] = ", ".join(f"{stage} {seconds:.3f} s" for stage, seconds in info.timings)
    rows["metadata"] = info.metadata and json.dumps(info.metadata, ensure_ascii=False)
    rows["error"] = info.error and f"{info.error.code}: {info.error.message}"
    if result := info.result:
        rows["model"] = result["model"]
        rows["warnings"] = " ".join(warning["message"] for warning in result["warnings"])
        rows["result"] = (
            result["text"] if "text" in result else json.dumps(result["value"], ensure_ascii=False)
        )
    return "".join(f"{name:<9} {value}\n" for name, value in rows.items() if value)
