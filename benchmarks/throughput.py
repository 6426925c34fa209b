"""How much audio the fleet and faster-whisper get through, and how well."""

import statistics
import sys
import time
from dataclasses import dataclass

from corpus import Clip, error_rate
from peer import Contender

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


def fastest(peers: dict[str, Contender], trial: list[Clip], language: str | None) -> tuple[str, Contender]:
    return min(peers.items(), key=lambda peer: _run(f"trial, {peer[0]}", peer[1], trial, language)[0])


def compare(
    work: str,
    clips: list[Clip],
    language: str | None,
    ours: Contender,
    peer: tuple[str, Contender],
    rounds: int,
) -> Throughput:
    """The two take turns, and the median of the rounds' ratios counts."""
    setting, theirs = peer
    own_times, peer_times = [], []
    for _ in range(rounds):
        seconds, peer_errors = _run(f"{work}, {setting}", theirs, clips, language)
        peer_times.append(seconds)
        seconds, errors = _run(f"{work}, speechfleet", ours, clips, language)
        own_times.append(seconds)
    audio = sum(clip.seconds for clip in clips)
    speed, peer_speed = (audio / statistics.median(times) for times in (own_times, peer_times))
    ratio = statistics.median(other / own for other, own in zip(peer_times, own_times, strict=True))
    return Throughput(work, speed, peer_speed, setting, ratio, errors, peer_errors)


def _run(label: str, contender: Contender, clips: list[Clip], language: str | None) -> tuple[float, float]:
    start = time.perf_counter()
    heard = contender(clips, language)
    seconds, errors = time.perf_counter() - start, error_rate(clips, heard)
    print(f"{label}: {seconds:.1f} s, {errors:.2f}% errors", file=sys.stderr, flush=True)
    return seconds, errors
