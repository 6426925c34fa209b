"""An open job whose input is its recogniser's encrypted transcript, for the `pii` unit. The recording is the key."""

import json
from collections.abc import Callable
from functools import partial

from speechfleet.contract.results import Transcript
from speechfleet.store.jobs.leases import Claim
from speechfleet.worker.jobs.open_source import OpenSource
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.models.base import AnyProcessor
from speechfleet.worker.models.pii.transcript_part import TranscriptPart


class OpenTranscript(OpenSource):
    def open(self, part: Part) -> Callable[[AnyProcessor], TranscriptPart]:
        transcript = self._run_opening(part, partial(self._read_transcript, part.claim))
        return lambda _: TranscriptPart(transcript)

    def _read_transcript(self, claim: Claim) -> Transcript:
        if self._source is None:
            self._open_source(claim, self._files)
        (fields,) = self.decrypt([json.loads(self._earlier_result(claim))])
        return Transcript.model_validate(fields)
