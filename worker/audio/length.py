"""How long a recording is, with as little decoding as its format allows."""

import math
from collections import deque

import av

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_AUDIO_SECONDS, MAX_CHANNELS, check_audio_seconds
from speechfleet.worker.audio.container import Media, next_recording, open_media
from speechfleet.worker.audio.recording import Recording
from speechfleet.worker.audio.source import Source

#: The pages that begin an Ogg recording's own streams all lie within this.
_OGG_HEAD_BYTES = 1024


def measure(source: Source) -> float:
    """The recording's rough length. Refuses what isn't audio or is too long."""
    with open_media(source) as media:
        return length_of(source, media)


def length_of(source: Source, media: Media) -> float:
    seconds, format = _first_length(source, media), media.container.format.name
    may_be_joined = format == "ogg" or (format == "wav" and media.promised_seconds)
    return _decode_length(source) if may_be_joined and _is_joined(source, format) else seconds


def count_channels(source: Source) -> int:
    with open_media(source) as media:
        count = media.stream.layout.nb_channels
    if count > MAX_CHANNELS:
        raise FleetError(
            "too_large", f"{source.name} has {count} channels, and up to {MAX_CHANNELS} can be split."
        )
    return max(1, count)


def _first_length(source: Source, media: Media) -> float:
    guessed = media.container.format.name in ("mp3", "aac") and not media.promised_seconds
    if media.seconds and media.seconds <= MAX_AUDIO_SECONDS and not guessed:
        return media.seconds
    # The header is silent or claims too much, or the length is a guess from the first frame's bit rate.
    stream = media.stream
    base = float(stream.time_base or 0)
    origin = stream.start_time or 0
    seconds = 0.0
    try:
        if media.seconds and base and media.container.format.name not in ("mp3", "aac"):
            media.container.seek(origin + int((MAX_AUDIO_SECONDS + 1) / base), stream=stream)
        for packet in media.container.demux(stream):
            if packet.pts is not None:
                seconds = max(seconds, (packet.pts + (packet.duration or 0) - origin) * base)
                check_audio_seconds(seconds, source.name)
    except av.FFmpegError:
        return seconds  # Damage is reported, with its times, when the recording is decoded.
    return seconds


def _is_joined(source: Source, format: str) -> bool:
    """Whether more recordings follow the first, of which its header knows nothing."""
    after = _OGG_HEAD_BYTES
    if format == "wav":
        with source.open() as file:
            file.seek(4)
            after = int.from_bytes(file.read(4), "little")
    return next_recording(source, format, after) is not None


def _decode_length(source: Source) -> float:
    recording = Recording(source)
    recording.wanted_from = math.inf
    deque(recording, maxlen=0)
    return recording.seconds
