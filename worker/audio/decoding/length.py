"""How long a recording is, with as little decoding as its format allows."""

from collections import deque
from contextlib import suppress

import av

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_AUDIO_SECONDS, MAX_CHANNELS, PART_SECONDS, check_audio_seconds
from speechfleet.worker.audio.decoding.container import Media, open_media
from speechfleet.worker.audio.decoding.damage import Damage
from speechfleet.worker.audio.decoding.mp3 import Mp3Decoder
from speechfleet.worker.audio.decoding.recording import Recording
from speechfleet.worker.audio.source import Source

#: An Ogg recording's beginning-of-stream pages all lie within this many bytes of its start. Such a page further on
#: means that another recording is concatenated to it.
_OGG_HEAD_BYTES = 1024
#: Where a FLAC file's timestamps are probed for a restart, as fractions of its size. With even spacing, the probes
#: could hit the same timestamp in each of several equally long recordings, and miss the restarts.
_FLAC_PROBE_FRACTIONS = (0.13, 0.31, 0.47, 0.71)
_FLAC_TAIL_BYTES = 2**17


def measure(source: Source) -> float:
    """The recording's approximate seconds. Raises `bad_audio` if it isn't audio, and `too_large` if it is too long."""
    with open_media(source) as media:
        return length_of(source, media)


def length_of(source: Source, media: Media) -> float:
    seconds = _first_length(source, media)
    is_concatenated = _is_concatenated(media)
    media.file.check()
    return _decode_length(source) if is_concatenated else seconds


def count_channels(source: Source) -> int:
    with open_media(source) as media:
        count = media.stream.layout.nb_channels
    if count > MAX_CHANNELS:
        raise FleetError(
            "too_large", f"{source.name} has {count} channels, and up to {MAX_CHANNELS} can be split."
        )
    return max(1, count)


def _first_length(source: Source, media: Media) -> float:
    """The seconds of the file's first recording, ignoring any that are concatenated to it."""
    guessed = media.format in ("mp3", "aac") and not media.promised_seconds
    if media.seconds and media.seconds <= MAX_AUDIO_SECONDS and not guessed:
        return media.seconds
    # The header's duration is missing, over the limit, or estimated from the first frame's bit rate, so count frames.
    if media.is_mp3:
        seconds = Mp3Decoder(media, Damage()).count_seconds()
        check_audio_seconds(seconds, source.name)
        return seconds
    stream = media.stream
    base = float(stream.time_base or 0)
    origin = stream.start_time or 0
    seconds = 0.0
    try:
        if media.seconds and base and media.format not in ("mp3", "aac"):
            media.container.seek(origin + int((MAX_AUDIO_SECONDS + 1) / base), stream=stream)
        for packet in media.container.demux(stream):
            if packet.pts is not None:
                seconds = max(seconds, (packet.pts + (packet.duration or 0) - origin) * base)
                check_audio_seconds(seconds, source.name)
    except av.FFmpegError:
        return seconds  # Damage is reported, with its times, when the recording is decoded.
    return seconds


def _is_concatenated(media: Media) -> bool:
    """Whether the file may be a concatenation, whose header describes only the first recording."""
    if media.format == "wav" and media.promised_seconds:
        return media.next_recording(int.from_bytes(media.file.peek(4, 4), "little")) is not None
    if media.format == "flac" and (media.promised_seconds or 0) > PART_SECONDS:
        return not _flac_is_in_order(media)
    return media.format == "ogg" and media.next_recording(_OGG_HEAD_BYTES) is not None


def _flac_is_in_order(media: Media) -> bool:
    """Whether a FLAC's timestamps rise steadily to the header's duration. In a concatenation they restart."""
    size = media.file.size
    times = []
    with suppress(av.FFmpegError):
        for offset in (
            *(int(fraction * size) for fraction in _FLAC_PROBE_FRACTIONS),
            max(0, size - _FLAC_TAIL_BYTES),
        ):
            media.container.seek(offset, unsupported_byte_offset=True)
            packets = media.container.demux(media.stream)
            ends = (each.pts + (each.duration or 0) for each in packets if each.pts is not None)
            times.append(next(ends, 0))
        *sampled, last = times
        return sampled == sorted(sampled) and max([last, *ends]) == media.stream.duration
    return False


def _decode_length(source: Source) -> float:
    recording = Recording(source)
    deque(recording, maxlen=0)
    return recording.seconds
