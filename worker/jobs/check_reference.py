"""A program that checks a reference in storage, and prints its verdict. It reads an `VoiceCheck` from stdin."""

import sys
from dataclasses import replace

from speechfleet.contract.errors import FleetError
from speechfleet.scheduler.voice_check import CheckResult, VoiceCheck
from speechfleet.worker.jobs.inputs import Input


def run_check(check: VoiceCheck) -> CheckResult:
    from speechfleet.worker.audio.reference import check_reference

    try:
        with Input(check.url, [check.storage_url]).open() as source:
            return CheckResult(seconds=check_reference(replace(source, name=check.name)))
    except FleetError as error:
        return CheckResult(code=error.code, message=error.message)


if __name__ == "__main__":
    print(
        run_check(VoiceCheck.model_validate_json(sys.stdin.buffer.read())).model_dump_json(ensure_ascii=True)
    )
