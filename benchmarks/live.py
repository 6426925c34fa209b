"""Live transcription, through the Realtime API: its delay, errors and memory, alone and in a crowd.

make bench-live SPEECH=/path/to/speech [ARGS="--only delay crowd"]
"""

import argparse
import base64
import itertools
import json
import statistics
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from harness.corpus import RATE, Clip, error_rate, read_samples, read_set
from harness.report import describe_cpu, print_table
from harness.testbed import Testbed, open_gateway
from websockets.sync.client import connect

from rig.timing import timed_clips
from speechfleet.store.files.joining import joiner_for

_UNIT, _PAUSE_MS, _CHUNK_SECONDS = "asr-fast", 300, 0.02
_ROUNDS = 3


@dataclass
class Told:
    texts: list[str] = field(default_factory=list)
    #: For each text, in seconds of the stream: when its turn's pause was over, and when it came.
    ends: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    @property
    def text(self) -> str:
        return " ".join(self.texts)


def pcm(samples: np.ndarray) -> bytes:
    return (samples.clip(-1, 1) * 32_767).astype("<i2").tobytes()


def stream(
    url: str, samples: np.ndarray, pace: float = 1, unit: str = _UNIT, pause_ms: int = _PAUSE_MS
) -> Told:
    """At `pace` times real time, with a second of quiet after it."""
    sound, told, size = pcm(np.append(samples, np.zeros(RATE))), Told(), 2 * round(_CHUNK_SECONDS * RATE)
    given = {
        "format": {"type": "audio/pcm", "rate": RATE},
        "transcription": {"model": unit, "language": "en"},
        "turn_detection": {"type": "server_vad", "silence_duration_ms": pause_ms},
    }
    with connect(url) as socket:

        def speak() -> None:
            for at in range(0, len(sound), size):
                time.sleep(max(0, start + (at + size) / 2 / RATE / pace - time.perf_counter()))
                audio = base64.b64encode(sound[at : at + size]).decode()
                socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
            socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
            socket.send(json.dumps({"type": "input_audio_buffer.clear"}))

        socket.send(json.dumps({"type": "session.update", "session": {"audio": {"input": given}}}))
        socket.recv(), socket.recv()
        start, ends, waiting, is_sent = time.perf_counter(), {}, set(), False
        threading.Thread(target=speak).start()
        while waiting or not is_sent:
            kind, item = (event := json.loads(socket.recv()))["type"].rpartition(".")[2], event.get("item_id")
            assert kind not in ("error", "failed"), event
            is_sent |= kind == "cleared"
            waiting = (
                waiting | {item}
                if kind == "committed"
                else waiting - {item}
                if kind == "completed"
                else waiting
            )
            if kind == "speech_stopped":
                ends[item] = event["audio_end_ms"] / 1000
            if kind == "completed" and event["transcript"]:
                told.texts.append(event["transcript"])
                told.ends.append(ends.get(item, len(sound) / 2 / RATE))
                told.times.append(time.perf_counter() - start)
    return told


@contextmanager
def live() -> Iterator[tuple[Testbed, str, psutil.Process]]:
    with open_gateway() as (testbed, http, pid), testbed.fleet.hold(_UNIT):
        url = f"ws://{http.base_url.netloc.decode()}/v1/realtime"
        whole(testbed, np.zeros(RATE))
        yield testbed, url, psutil.Process(pid)


def whole(testbed: Testbed, samples: np.ndarray, unit: str = _UNIT) -> str:
    wav = joiner_for("wav", RATE).head(len(samples)) + pcm(samples)
    return testbed.fleet.transcribe(wav, unit=unit, language="en").result().text


def with_noise(samples: np.ndarray, decibels: float) -> np.ndarray:
    """Pink noise, that far under the clip's mean power."""
    spectrum = np.fft.rfft(np.random.default_rng(len(samples)).normal(size=len(samples)))
    noise = np.fft.irfft(spectrum / np.sqrt(np.fft.rfftfreq(len(samples), 1 / RATE) + 50), len(samples))
    return samples + noise * samples.std() / noise.std() / 10 ** (decibels / 20)


def delay(speech: Path) -> None:
    ends = {path: words[-1][2] for path, words in timed_clips(speech).items()}
    with live() as (_, url, _):
        waits = [stream(url, read_samples(path)).times[-1] - end for path, end in [*ends.items()] * _ROUNDS]
    print(f"Final text {statistics.median(waits):.2f} s after the last word, and at most {max(waits):.2f} s.")


def errors(speech: Path) -> None:
    """Four times as fast as it is spoken, which leaves time for the partial texts that deltas come from."""
    clips, rows = read_set(speech / "clips"), []
    clean = [read_samples(clip.path) for clip in clips]
    sets = {"clean": clean, "noise at 10 dB": [with_noise(each, 10) for each in clean]}
    with live() as (testbed, url, _):
        for unit, (name, sounds) in itertools.product((_UNIT, "asr-parakeet"), sets.items()):
            texts = [[whole(testbed, sound, unit) for sound in sounds]]
            texts += [
                [stream(url, sound, 4, unit, pause).text for sound in sounds] for pause in (_PAUSE_MS, 600)
            ]
            rows.append([f"{unit}, {name}", *(f"{error_rate(clips, each):.1f}" for each in texts)])
            print(rows[-1], file=sys.stderr)
    print_table(("Word errors, %", "Sent whole", "Live, pause of 0.3 s", "Pause of 0.6 s"), rows)


def _talk(clips: Sequence[Clip]) -> np.ndarray:
    return np.concatenate([np.append(read_samples(clip.path), np.zeros(RATE // 2)) for clip in clips])


def crowd(speech: Path) -> None:
    clips = read_set(speech / "clips")
    shares = [clips[number::8] for number in range(8)]
    with live() as (_, url, _), ThreadPoolExecutor(8) as pool:
        told = list(pool.map(partial(stream, url), list(map(_talk, shares))))
    waits = [
        at - end + _PAUSE_MS / 1000 for each in told for at, end in zip(each.times, each.ends, strict=True)
    ]
    said = [Clip(Path(), " ".join(clip.text for clip in share), "en", 0) for share in shares]
    print(
        f"Eight streams, {len(waits)} turns: final text {statistics.median(waits):.2f} s after the speech, "
        f"and at most {max(waits):.2f} s. Word errors {error_rate(said, [each.text for each in told]):.2f}%."
    )


def hour(speech: Path) -> None:
    """At twelve times real time."""
    sizes = []
    with live() as (testbed, url, gateway), ThreadPoolExecutor(1) as pool:
        (child,) = psutil.Process(testbed.workers[0].pid).children()
        running = pool.submit(stream, url, np.resize(_talk(read_set(speech / "clips")), 3600 * RATE), 12)
        while not running.done():
            sizes.append([each.memory_info().rss / 2**20 for each in (gateway, child)])
            time.sleep(1)
    sixths = [np.median(each, axis=0) for each in np.array_split(np.array(sizes), 6)]
    print(f"An hour gave {len(running.result().texts)} texts.")
    rows = [
        [name, *(f"{each[at]:.0f}" for each in sixths)]
        for at, name in enumerate(("Gateway", "Worker's child"))
    ]
    print_table(("MiB, up to minute", *map(str, range(10, 61, 10))), rows)


def main() -> None:
    measures = {each.__name__: each for each in (delay, errors, crowd, hour)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    options = parser.parse_args()
    if not (options.speech / "clips").is_dir():
        parser.error("give the folder of labelled speech: make bench-live SPEECH=/path/to/speech")
    print(f"{describe_cpu()}\n")
    for name in options.only:
        measures[name](options.speech.resolve())


if __name__ == "__main__":
    main()
