"""Live transcription, through the Realtime API: its delay, errors and memory, with one stream and with eight.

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
from websockets.sync.client import connect

from harness.corpus import RATE, Clip, error_rate, read_samples, read_set
from harness.report import describe_cpu, print_table, speech_folder
from harness.testbed import Testbed, open_gateway
from rig.timing import timed_clips
from speechfleet.store.files.joining import joiner_for

_UNIT = "asr-fast"
#: The silence that ends a turn.
_PAUSE_MS = 300
_CHUNK_SECONDS = 0.02
_ROUNDS = 3


@dataclass
class Finals:
    """The final transcripts of one stream, one for each turn."""

    texts: list[str] = field(default_factory=list)
    #: When each turn's closing pause was over, in seconds since the stream began.
    ends: list[float] = field(default_factory=list)
    #: When each transcript arrived, on the same clock.
    times: list[float] = field(default_factory=list)

    @property
    def text(self) -> str:
        return " ".join(self.texts)


def pcm(samples: np.ndarray) -> bytes:
    return (samples.clip(-1, 1) * 32_767).astype("<i2").tobytes()


def stream(
    url: str, samples: np.ndarray, pace: float = 1, unit: str = _UNIT, pause_ms: int = _PAUSE_MS
) -> Finals:
    """Stream the samples at `pace` times real time, followed by a second of silence."""
    data = pcm(np.append(samples, np.zeros(RATE)))
    chunk_bytes = 2 * round(_CHUNK_SECONDS * RATE)
    finals = Finals()
    audio_input = {
        "format": {"type": "audio/pcm", "rate": RATE},
        "transcription": {"model": unit, "language": "en"},
        "turn_detection": {"type": "server_vad", "silence_duration_ms": pause_ms},
    }
    with connect(url) as socket:

        def send_audio() -> None:
            for at in range(0, len(data), chunk_bytes):
                time.sleep(max(0, start + (at + chunk_bytes) / 2 / RATE / pace - time.perf_counter()))
                audio = base64.b64encode(data[at : at + chunk_bytes]).decode()
                socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
            socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
            socket.send(json.dumps({"type": "input_audio_buffer.clear"}))

        socket.send(json.dumps({"type": "session.update", "session": {"audio": {"input": audio_input}}}))
        for _ in ("session.created", "session.updated"):
            socket.recv()
        start = time.perf_counter()
        ends, waiting = {}, set()
        is_sent = False
        threading.Thread(target=send_audio).start()
        while waiting or not is_sent:
            event = json.loads(socket.recv())
            kind, item = event["type"].rpartition(".")[2], event.get("item_id")
            assert kind not in ("error", "failed"), event
            if kind == "cleared":
                is_sent = True
            elif kind == "committed":
                waiting.add(item)
            elif kind == "speech_stopped":
                ends[item] = event["audio_end_ms"] / 1000
            elif kind == "completed":
                waiting.discard(item)
                if event["transcript"]:
                    finals.texts.append(event["transcript"])
                    finals.ends.append(ends.get(item, len(data) / 2 / RATE))
                    finals.times.append(time.perf_counter() - start)
    return finals


@contextmanager
def open_realtime() -> Iterator[tuple[Testbed, str, psutil.Process]]:
    with open_gateway() as (testbed, http, pid), testbed.fleet.hold(_UNIT):
        url = f"ws://{http.base_url.netloc.decode()}/v1/realtime"
        transcribe_whole(testbed, np.zeros(RATE))
        yield testbed, url, psutil.Process(pid)


def transcribe_whole(testbed: Testbed, samples: np.ndarray, unit: str = _UNIT) -> str:
    wav = joiner_for("wav", RATE).head(len(samples)) + pcm(samples)
    return testbed.fleet.transcribe(wav, unit=unit, language="en").result().text


def with_noise(samples: np.ndarray, decibels: float) -> np.ndarray:
    """Add pink noise at a signal-to-noise ratio of `decibels`."""
    spectrum = np.fft.rfft(np.random.default_rng(len(samples)).normal(size=len(samples)))
    noise = np.fft.irfft(spectrum / np.sqrt(np.fft.rfftfreq(len(samples), 1 / RATE) + 50), len(samples))
    return samples + noise * samples.std() / noise.std() / 10 ** (decibels / 20)


def delay(speech: Path) -> None:
    ends = {path: words[-1][2] for path, words in timed_clips(speech).items()}
    with open_realtime() as (_, url, _):
        waits = [stream(url, read_samples(path)).times[-1] - end for path, end in [*ends.items()] * _ROUNDS]
    print(f"Final text {statistics.median(waits):.2f} s after the last word, and at most {max(waits):.2f} s.")


def errors(speech: Path) -> None:
    """Score live against whole-file transcripts. Four times real time still leaves room for partial transcripts."""
    clips = read_set(speech / "clips")
    rows = []
    clean = [read_samples(clip.path) for clip in clips]
    sets = {"clean": clean, "noise at 10 dB": [with_noise(each, 10) for each in clean]}
    with open_realtime() as (testbed, url, _):
        for unit, (name, recordings) in itertools.product((_UNIT, "asr-parakeet"), sets.items()):
            texts = [[transcribe_whole(testbed, samples, unit) for samples in recordings]]
            texts += [
                [stream(url, samples, 4, unit, pause).text for samples in recordings]
                for pause in (_PAUSE_MS, 600)
            ]
            rows.append([f"{unit}, {name}", *(f"{error_rate(clips, each):.1f}" for each in texts)])
            print(rows[-1], file=sys.stderr)
    print_table(("Word errors, %", "Sent whole", "Live, pause of 0.3 s", "Pause of 0.6 s"), rows)


def _join_with_pauses(clips: Sequence[Clip]) -> np.ndarray:
    return np.concatenate([np.append(read_samples(clip.path), np.zeros(RATE // 2)) for clip in clips])


def crowd(speech: Path) -> None:
    clips = read_set(speech / "clips")
    shares = [clips[number::8] for number in range(8)]
    with open_realtime() as (_, url, _), ThreadPoolExecutor(8) as pool:
        finals = list(pool.map(partial(stream, url), list(map(_join_with_pauses, shares))))
    waits = [
        at - end + _PAUSE_MS / 1000 for each in finals for at, end in zip(each.times, each.ends, strict=True)
    ]
    references = [Clip(Path(), " ".join(clip.text for clip in share), "en", 0) for share in shares]
    print(
        f"Eight streams, {len(waits)} turns: final text {statistics.median(waits):.2f} s after the speech, "
        f"and at most {max(waits):.2f} s. Word errors {error_rate(references, [each.text for each in finals]):.2f}%."
    )


def hour(speech: Path) -> None:
    """Track memory over an hour of audio, streamed at twelve times real time."""
    sizes = []
    with open_realtime() as (testbed, url, gateway), ThreadPoolExecutor(1) as pool:
        (child,) = psutil.Process(testbed.workers[0].pid).children()
        running = pool.submit(
            stream, url, np.resize(_join_with_pauses(read_set(speech / "clips")), 3600 * RATE), 12
        )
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
    parser.add_argument("speech", type=speech_folder)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    options = parser.parse_args()
    print(f"{describe_cpu()}\n")
    for name in options.only:
        measures[name](options.speech)


if __name__ == "__main__":
    main()
