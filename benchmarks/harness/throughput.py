"""How much audio the fleet and faster-whisper get through, and how well."""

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
    """They take turns, and the median of the rounds' ratios counts."""
    setting, theirs = peer
    sides = [(setting, theirs), *(("speechfleet", each) for each in ours)]
    runs = [[_run(f"{work}, {name}", side, clips, language) for name, side in sides] for _ in range(rounds)]
    (peer_times, peer_errors), *own = (list(zip(*side, strict=True)) for side in zip(*runs, strict=True))
    audio = sum(clip.seconds for clip in clips)
    return [
        Throughput(
            work,
            audio / statistics.median(times),
            audio / statistics.median(peer_times),
            setting,
            statistics.median(other / one for other, one in zip(peer_times, times, strict=True)),
            errors[-1],
            peer_errors[-1],
        )
        for times, errors in own
    ]


def _run(label: str, contender: Transcriber, clips: list[Clip], language: str | None) -> tuple[float, float]:
    start = time.perf_counter()
    heard = contender(clips, language)
    seconds, errors = time.perf_counter() - start, error_rate(clips, heard)
    print(f"{label}: {seconds:.1f} s, {errors:.2f}% errors", file=sys.stderr, flush=True)
    return seconds, errors
