"""How long one short clip takes: on a warm worker, after an idle eviction, and from cold."""

import os
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

from harness.corpus import Clip, Transcriber
from harness.measuring import timed, until
from harness.testbed import SPEECHFLEET
from peers.whisper import peer_command
from speechfleet.client import Fleet

HEADER = ("One clip", "Seconds", "Peer's", "Ratio")
_EVICTING_SOON = {"SPEECHFLEET_RESIDENCY__IDLE_SECONDS": "1", "SPEECHFLEET_RESIDENCY__SWEEP_SECONDS": "1"}


@dataclass(frozen=True)
class Latency:
    work: str
    #: The fleet's seconds and the peer's, for each clip.
    pairs: Sequence[tuple[float, float]]

    @property
    def ratio(self) -> float:
        return statistics.median(ours / theirs for ours, theirs in self.pairs)

    def cells(self) -> list[str]:
        medians = map(statistics.median, zip(*self.pairs, strict=True))
        return [self.work, *(f"{figure:.2f}" for figure in (*medians, self.ratio))]


def command_seconds(command: Sequence[str]) -> float:
    return timed(partial(subprocess.run, command, check=True, capture_output=True))


def warm(clips: list[Clip], ours: Transcriber, peers: dict[str, Transcriber]) -> Latency:
    """For each clip, the quickest of the peer's settings counts."""
    pairs = [
        (
            timed(partial(ours, [clip], "en")),
            min(timed(partial(peer, [clip], "en")) for peer in peers.values()),
        )
        for clip in clips
    ]
    return Latency("on a warm worker", pairs)


def after_eviction(clips: list[Clip], converted: str) -> Latency:
    """Each job is sent as soon as the unit is evicted, so its time includes the start of a new device process."""
    with patch.dict(os.environ, _EVICTING_SOON), Fleet() as fleet:

        def transcribe(clip: Clip) -> None:
            fleet.transcribe(clip.path, language="en").result()

        transcribe(clips[0])
        ours = []
        for clip in clips:
            until(lambda: not fleet.status().workers[0].resident)
            ours.append(timed(partial(transcribe, clip)))
    theirs = [command_seconds(peer_command(converted, clip)) for clip in clips]
    return Latency("after idle eviction", list(zip(ours, theirs, strict=True)))


def from_cold(clips: list[Clip], converted: str) -> Latency:
    pairs = [
        (
            command_seconds([SPEECHFLEET, "transcribe", str(clip.path), "--language", "en"]),
            command_seconds(peer_command(converted, clip)),
        )
        for clip in clips
    ]
    return Latency("as a command from cold", pairs)
