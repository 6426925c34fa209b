"""How much audio the fleet and faster-whisper get through, and how well."""

import statistics
import sys
import time
from dataclasses import dataclass

from corpus import Clip, error_rate
from peer import Contender

HEADER = ("Work", "Audio s per s", "Peer's fastest", "Ratio", "Errors, %", "That peer's", "Peer's fewest")
_OURS = "speechfleet"


@dataclass(frozen=True)
class Throughput:
    work: str
    speed: float
    peer_speed: float
    peer_setting: str
    ratio: float
    errors: float
    peer_errors: float
    peer_fewest_errors: float

    def cells(self) -> list[str]:
        figures = (self.ratio, self.errors, self.peer_errors, self.peer_fewest_errors)
        peer = f"{self.peer_speed:.1f}, {self.peer_setting}"
        return [self.work, f"{self.speed:.1f}", peer, *(f"{figure:.2f}" for figure in figures)]


def compare(
    work: str,
    clips: list[Clip],
    language: str | None,
    ours: Contender,
    peers: dict[str, Contender],
    rounds: int,
) -> Throughput:
    """Every setting runs once. Then the fleet and the peer's fastest take turns, and the median ratio counts."""
    contenders = {**peers, _OURS: ours}
    seconds: dict[str, list[float]] = {}
    errors = {}

    def run(label: str) -> None:
        start = time.perf_counter()
        heard = contenders[label](clips, language)
        seconds.setdefault(label, []).append(time.perf_counter() - start)
        errors[label] = error_rate(clips, heard)
        print(f"{work}, {label}: {seconds[label][-1]:.1f} s, {errors[label]:.2f}% errors", file=sys.stderr)

    for label in contenders:
        run(label)
    fastest = min(peers, key=lambda label: seconds[label][0])
    for _ in range(rounds - 1):
        run(fastest)
        run(_OURS)
    audio = sum(clip.seconds for clip in clips)
    speed, peer_speed = (audio / statistics.median(seconds[label]) for label in (_OURS, fastest))
    ratio = statistics.median(
        theirs / own for theirs, own in zip(seconds[fastest], seconds[_OURS], strict=True)
    )
    fewest = min(errors[label] for label in peers)
    return Throughput(work, speed, peer_speed, fastest, ratio, errors[_OURS], errors[fastest], fewest)
