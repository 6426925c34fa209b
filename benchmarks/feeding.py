"""How fast a worker can feed its device, and how busy it keeps one.

make bench-feeding SPEECH=/path/to/speech [ARGS="--rounds 1 --only long"]
"""

import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from corpus import joined, read_set
from report import options_parser, print_table, processor
from stand import Stand, stand, timed

from rig.parakeet import tiny_parakeet
from speechfleet.worker.devices.cpu import usable_cores

_PARTS = ("long", "short", "busy")
#: The chapters, which last 13 minutes, are repeated this often.
_COPIES = 5
_SHORT_SECONDS = 20
_FFMPEG = ("ffmpeg", "-nostdin", "-v", "error", "-y")
#: What the stand-in sleeps for each batch, and the seconds of audio that it takes in one.
_STAND_IN = ("0.75", "400")


def make_inputs(speech: Path, folder: Path) -> tuple[Path, list[Path], float]:
    """One long file and the same sound in short ones, as 44.1 kHz stereo MP3s, and its seconds."""
    talk = joined(read_set(speech / "chapters") * _COPIES, folder / "talk.wav")
    encode = [*_FFMPEG, "-i", str(talk.path), "-ar", "44100", "-ac", "2", "-b:a", "128k"]
    subprocess.run([*encode, folder / "long.mp3"], check=True)
    cut = ["-c", "copy", "-f", "segment", "-segment_time", str(_SHORT_SECONDS), str(folder / "short%04d.mp3")]
    subprocess.run([*_FFMPEG, "-i", folder / "long.mp3", *cut], check=True)
    return folder / "long.mp3", sorted(folder.glob("short*.mp3")), talk.seconds


def ffmpeg_seconds(files: Sequence[Path], *options: str) -> float:
    """For a process on each core to get through them once. Each decodes all of a lone file, so its time is shared."""
    cores = usable_cores()
    work = list(files) * (cores if len(files) == 1 else 1)

    def decode(file: Path) -> None:
        subprocess.run([*_FFMPEG, "-i", file, *options, "-f", "null", "-"], check=True)

    with ThreadPoolExecutor(cores) as pool:
        return timed(lambda: list(pool.map(decode, work))) * len(files) / len(work)


def transcribe(site: Stand, files: Sequence[Path]) -> None:
    jobs = [site.fleet.transcribe(file, unit="asr-parakeet") for file in files]
    if any(job.result().text for job in jobs):
        raise RuntimeError("the model should say nothing")


def feeding(site: Stand, name: str, files: Sequence[Path], seconds: float, rounds: int) -> list[str]:
    times = []
    for _ in range(rounds):
        times.append(
            (
                timed(partial(transcribe, site, files)),
                ffmpeg_seconds(files),
                ffmpeg_seconds(files, "-ar", "16000", "-ac", "1"),
            )
        )
        print(name, *(f"{each:.2f} s" for each in times[-1]), file=sys.stderr, flush=True)
    rates = [f"{seconds / statistics.median(column):.0f}" for column in zip(*times, strict=True)]
    plain, resampled = (f"{statistics.median(each[at] / each[0] for each in times):.2f}" for at in (1, 2))
    return [name, rates[0], rates[1], plain, rates[2], resampled]


def busy_share(site: Stand, files: Sequence[Path]) -> float:
    """From the first batch's start to the last one's end."""
    (log := site.folder / "batches").unlink(missing_ok=True)
    transcribe(site, files)
    spans = [tuple(map(float, line.split())) for line in log.read_text().splitlines()]
    return sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0])


def main() -> None:
    parser = options_parser(__doc__, _PARTS)
    options = parser.parse_args()
    if not shutil.which("ffmpeg"):
        parser.error("the ffmpeg program is the peer, and must be installed")
    print(f"{processor()}\n")
    with stand(units=()) as site:
        long, short, seconds = make_inputs(options.speech, site.folder)
        tiny_parakeet(model := site.folder / "tiny", silent=True)
        settings = {"units__asr_parakeet__model": str(model), "device": "cpu"}
        site.spawn("beat", str(Path(sys.executable).with_name("speechfleet")), "beat")
        worker = site.worker(plain=False, **settings)
        transcribe(site, short[:8])
        works = {"long": [long], "short": short}
        rows = [
            feeding(site, name, works[name], seconds, options.rounds)
            for name in works
            if name in options.only
        ]
        print_table(("Files", "Audio s per s", "ffmpeg's", "Ratio", "With resampling", "Ratio"), rows)
        if "busy" in options.only:
            worker.terminate()
            worker.wait()
            site.spawn("stand-in", sys.executable, "-m", "stand_in", *_STAND_IN, **settings)
            shares = {
                name: [f"{busy_share(site, files * 2):.1%}" for _ in range(options.rounds)]
                for name, files in works.items()
            }
            print_table(
                ("Backlog", "Device busy, by round"),
                [[name, ", ".join(each)] for name, each in shares.items()],
            )


if __name__ == "__main__":
    main()
