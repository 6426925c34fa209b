"""A program that checks a reference in storage, and prints its verdict. It reads an `Inquiry` from stdin."""

import sys
from dataclasses import replace

from speechfleet.contract.errors import FleetError
from speechfleet.scheduler.screening import Inquiry, Verdict
from speechfleet.worker.inputs import open_input


def judge(inquiry: Inquiry) -> Verdict:
    from speechfleet.worker.audio.reference import check_reference

    try:
        with open_input(inquiry.url, [inquiry.storage_url]) as source:
            return Verdict(seconds=check_reference(replace(source, name=inquiry.name)))
    except FleetError as error:
        return Verdict(code=error.code, message=error.message)


if __name__ == "__main__":
    print(judge(Inquiry.model_validate_json(sys.stdin.buffer.read())).model_dump_json(ensure_ascii=True))
