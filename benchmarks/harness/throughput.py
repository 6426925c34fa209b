"""The speed and word error rate of the fleet and of a peer, on the same clips."""

import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from harness.corpus import Clip, Transcriber, error_rate

HEADER = ("Work", "Audio s per s", "Peer's fastest", "Ratio", "Errors, %", "Peer's")


@dataclass(frozen=True)
class Throughput:
    work: str
    speed: float
    peer_speed: float
    peer_setting: str
    ratio: float
    errors: float
    peer_errors: float

    def cells(self) -> list[str]:
        figures = (self.ratio, self.errors, self.peer_errors)
        peer = f"{self.peer_speed:.1f}, {self.peer_setting}"
        return [self.work, f"{self.speed:.1f}", peer, *(f"{figure:.2f}" for figure in figures)]


def fastest(
    peers: dict[str, Transcriber], trial: list[Clip], language: str | None
) -> tuple[str, Transcriber]:
    """The peer's setting that transcribes the trial clips soonest, with its name."""
    return min(peers.items(), key=lambda peer: _run(f"trial, {peer[0]}", peer[1], trial, language)[0])


def compare(
    work: str,
    clips: list[Clip],
    language: str | None,
    ours: Transcriber,
    peer: tuple[str, Transcriber],
    rounds: int,
) -> Throughput:
    return compare_each(work, clips, language, [ours], peer, rounds)[0]


def compare_each(
    work: str,
    clips: list[Clip],
    language: str | None,
    ours: Sequence[Transcriber],
    peer: tuple[str, Transcriber],
    rounds: int,
) -> list[Throughput]:
    """Compare each of `ours` with the peer. The sides alternate, and the ratio is the median over the rounds."""
    setting, theirs = peer
    sides = [(setting, theirs), *(("speechfleet", each) for each in ours)]
    times: list[list[float]] = [[] for _ in sides]
    errors = [0.0] * len(sides)
    for _ in range(rounds):
        for index, (name, side) in enumerate(sides):
            seconds, errors[index] = _run(f"{work}, {name}", side, clips, language)
            times[index].append(seconds)
    audio_seconds = sum(clip.seconds for clip in clips)
    peer_times = times[0]
    return [
        Throughput(
            work=work,
            speed=audio_seconds / statistics.median(own_times),
            peer_speed=audio_seconds / statistics.median(peer_times),
            peer_setting=setting,
            ratio=statistics.median(other / own for other, own in zip(peer_times, own_times, strict=True)),
            errors=own_errors,
            peer_errors=errors[0],
        )
        for own_times, own_errors in zip(times[1:], errors[1:], strict=True)
    ]


def _run(label: str, transcribe: Transcriber, clips: list[Clip], language: str | None) -> tuple[float, float]:
    """The seconds that the clips took, and their word error rate."""
    start = time.perf_counter()
    transcripts = transcribe(clips, language)
    seconds = time.perf_counter() - start
    errors = error_rate(clips, transcripts)
    print(f"{label}: {seconds:.1f} s, {errors:.2f}% errors", file=sys.stderr, flush=True)
    return seconds, errors
