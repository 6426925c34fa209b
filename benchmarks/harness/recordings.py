"""Makes the files that a fleet is timed on from labelled clips. It uses PyAV, since a GPU host may lack ffmpeg."""

import io
import itertools
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import av

from harness.corpus import Clip, joined

_MP3_RATE = 44_100
_MP3_BITS_A_SECOND = 128_000
_MP3_FRAME_SAMPLES = 1152


def long_mp3(clips: Sequence[Clip], seconds: float, path: Path) -> Clip:
    """Loop the clips into a 44.1 kHz stereo MP3 of at least `seconds`, which ends with a whole clip."""
    frames: list[bytes] = []
    texts = []
    looped = itertools.cycle(clips)
    while len(frames) * _MP3_FRAME_SAMPLES < seconds * _MP3_RATE:
        clip = next(looped)
        frames += _mp3_frames(clip)
        texts.append(clip.text)
    # The muxer adds the header with the file's length, which most MP3s have.
    with av.open(io.BytesIO(b"".join(frames)), format="mp3") as bare, av.open(path, "w") as file:
        stream = file.add_stream_from_template(bare.streams.audio[0])
        for packet in bare.demux():
            if packet.size:
                packet.stream = stream
                file.mux(packet)
    return Clip(path, " ".join(texts), "en", len(frames) * _MP3_FRAME_SAMPLES / _MP3_RATE)


def looped_wav(clips: Sequence[Clip], seconds: float, path: Path) -> Clip:
    """Loop the clips into a 16 kHz WAV of at least `seconds`, which ends with a whole clip."""
    ends = itertools.accumulate(clip.seconds for clip in itertools.cycle(clips))
    count = next(count for count, end in enumerate(ends, 1) if end >= seconds)
    return joined(list(itertools.islice(itertools.cycle(clips), count)), path)


def copies(clips: Sequence[Clip], count: int, folder: Path) -> list[Clip]:
    """Fill a new folder with `count` files that cycle through the clips. Repeats are hard links, to save disk."""
    folder.mkdir()
    made = [
        replace(clip, path=folder / f"{number:05}{clip.path.suffix}")
        for number, clip in zip(range(count), itertools.cycle(clips))
    ]
    for number, each in enumerate(made):
        if number < len(clips):
            shutil.copyfile(clips[number].path, each.path)
        else:
            each.path.hardlink_to(made[number % len(clips)].path)
    return made


@cache
def _mp3_frames(clip: Clip) -> list[bytes]:
    """A clip's MP3 frames. They are cached, since encoding an hour would take longer than the benchmark."""
    encoder = av.CodecContext.create("libmp3lame", "w")
    encoder.sample_rate, encoder.bit_rate = _MP3_RATE, _MP3_BITS_A_SECOND
    encoder.layout, encoder.format = "stereo", "fltp"
    with av.open(clip.path) as file:
        packets = []
        for frame in (*file.decode(audio=0), None):  # None flushes the encoder.
            packets += encoder.encode(frame)
        return list(map(bytes, packets))
