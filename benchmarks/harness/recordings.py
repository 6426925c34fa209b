"""Labelled clips made into the files that a fleet is timed on. It needs no ffmpeg program."""

import io
import itertools
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import av

from harness.corpus import Clip

_MP3_RATE, _MP3_BITS_A_SECOND, _MP3_FRAME = 44_100, 128_000, 1152


def long_mp3(clips: Sequence[Clip], seconds: float, path: Path) -> Clip:
    """The clips over and over in 44.1 kHz stereo, up to the end of the one that reaches `seconds`."""
    frames, texts, turns = list[bytes](), [], itertools.cycle(clips)
    while len(frames) * _MP3_FRAME < seconds * _MP3_RATE:
        frames += _mp3_frames(clip := next(turns))
        texts.append(clip.text)
    # The muxer adds the header with the file's length, which most MP3s have.
    with av.open(io.BytesIO(b"".join(frames)), format="mp3") as bare, av.open(path, "w") as file:
        stream = file.add_stream_from_template(bare.streams.audio[0])
        for packet in bare.demux():
            if packet.size:
                packet.stream = stream
                file.mux(packet)
    return Clip(path, " ".join(texts), "en", len(frames) * _MP3_FRAME / _MP3_RATE)


def copies(clips: Sequence[Clip], count: int, folder: Path) -> list[Clip]:
    """A new folder of `count` files, which are the clips over and over. They are links, to spare the disk."""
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
    """Each clip is encoded once, since encoding an hour would take longer than all that is timed."""
    encoder = av.CodecContext.create("libmp3lame", "w")
    encoder.sample_rate, encoder.bit_rate = _MP3_RATE, _MP3_BITS_A_SECOND
    encoder.layout, encoder.format = "stereo", "fltp"
    with av.open(clip.path) as file:
        return [bytes(each) for frame in (*file.decode(audio=0), None) for each in encoder.encode(frame)]
