"""The whole fleet against faster-whisper, on the same model and machine, in one run.

make bench-transcription SPEECH=/path/to/speech [ARGS="--model openai/whisper-small --rounds 1 --only clips"]
"""

import os
import statistics
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from harness import encoder_efficiency, latency, throughput
from harness.corpus import Clip, joined, read_set
from harness.plot import plot
from harness.report import describe_cpu, options_parser, print_table
from harness.testbed import SPEECHFLEET
from peers.whisper import convert_for_peer, peer_settings
from speechfleet.client import Fleet

_MODELS = ("openai/whisper-base", "openai/whisper-small")
_SETS = ("clips", "chapters", "meetings", "languages")
_MEASURES = (*_SETS, "waits", "peak")
#: How many clips are timed one at a time, for latency.
_LONE_CLIPS = 7
#: How many clips find the peer's fastest setting.
_TRIAL_CLIPS = 4


def measure(model: str, speech: Path, measures: Sequence[str], rounds: int, folder: Path) -> dict[str, float]:
    """Print a model's tables, and give how many times as fast as the peer each kind of work was."""
    os.environ |= {"SPEECHFLEET_DATA_DIR": str(folder / "data"), "SPEECHFLEET_DEVICE": "cpu"}
    os.environ["SPEECHFLEET_UNITS__ASR__MODEL"] = model
    # Idle eviction is off, since the fleet sits idle for long while the peer runs.
    os.environ["SPEECHFLEET_RESIDENCY__IDLE_SECONDS"] = "0"
    converted = convert_for_peer(model, folder / "peer")
    peers = peer_settings(converted)
    by_length = sorted(read_set(speech / "clips"), key=lambda clip: clip.seconds)
    lone = [by_length[(2 * index + 1) * len(by_length) // (2 * _LONE_CLIPS)] for index in range(_LONE_CLIPS)]
    rates, times = [], []
    with Fleet() as fleet:

        def ours(clips: list[Clip], language: str | None) -> list[str]:
            jobs = [fleet.transcribe(clip.path, language=language) for clip in clips]
            return [job.result().text for job in jobs]

        for warm_up in (ours, *peers.values()):
            warm_up(lone[:2], "en")
        for work in (name for name in _SETS if name in measures):
            clips = read_set(speech / work)
            language = None if work == "languages" else "en"
            if work == "chapters":
                # The peer's replicas each take whole files, so they can't help with one long recording.
                settings = ("sequential", "batched")
                trial = [joined(clips[: len(clips) // 6], folder / "trial.wav")]
                clips = [joined(clips, folder / "all.wav")]
            else:
                settings = ("sequential", "batched", "a replica per core")
                trial = clips[:: len(clips) // _TRIAL_CLIPS][:_TRIAL_CLIPS]
            peer = throughput.fastest({name: peers[name] for name in settings}, trial, language)
            rates.append(throughput.compare(work, clips, language, ours, peer, rounds))
        if "waits" in measures:
            times.append(
                latency.warm(lone, ours, {name: peers[name] for name in ("no timestamps", "batched")})
            )
    if "waits" in measures:
        times += [latency.after_eviction(lone, converted), latency.from_cold(lone, converted)]
    print(f"{model}, {describe_cpu()}, faster-whisper {version('faster-whisper')}\n")
    print_table(throughput.HEADER, [each.cells() for each in rates])
    print_table(latency.HEADER, [each.cells() for each in times])
    if "peak" in measures:
        print_table(
            encoder_efficiency.HEADER, [encoder_efficiency.encoder_cells(model, folder / "data" / "models")]
        )
    speeds = {each.work: each.ratio for each in rates}
    return speeds | {f"one clip {each.work}": 1 / each.ratio for each in times}


def main() -> None:
    parser = options_parser(__doc__, _MEASURES)
    parser.add_argument("--model", nargs="+", default=_MODELS)
    parser.add_argument("--plot", type=Path, default=Path("build/speed.svg"))
    options = parser.parse_args()
    speeds = {}
    for model in options.model:
        with tempfile.TemporaryDirectory() as scratch:
            speeds[Path(model).name] = measure(
                model, options.speech, options.only, options.rounds, Path(scratch)
            )
    if all(speeds.values()):
        plot(speeds, options.plot)
    helps = [latency.command_seconds([SPEECHFLEET, "--help"]) for _ in range(9)]
    print(f"`speechfleet --help`: {statistics.median(helps):.2f} s")


if __name__ == "__main__":
    main()
