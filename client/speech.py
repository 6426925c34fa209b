"""Streaming a speech job's audio while it is synthesised."""

from collections.abc import Callable, Iterator

from speechfleet.client.transports.base import Transport
from speechfleet.contract.errors import FleetError
from speechfleet.contract.results import Speech, StoredAudio
from speechfleet.contract.speech import Sentence
from speechfleet.store.files.joining import joiner_for
from speechfleet.store.redis.waits import Operation, Wait


def stream_audio(
    transport: Transport,
    job_id: str,
    sentences: Iterator[Sentence | Wait],
    finished: Callable[[], Operation[Speech | None]],
) -> Iterator[bytes | Wait]:
    """Yields a chunk of the audio file for each sentence. `finished` gives the job's result once it has succeeded.

    Each sentence has a file of its own until soon after the job succeeds. From then on, the stream continues at the
    same offset in the joined file.
    """
    joiner = None
    speech: Speech | None = None
    joined_file: Iterator[bytes] | None = None
    buffer = bytearray()
    bytes_yielded = 0
    for sentence in sentences:
        if isinstance(sentence, Wait):
            yield sentence
            continue
        head = b""
        if joiner is None:
            joiner = joiner_for(sentence.format, sentence.sample_rate)
            speech = yield from finished()
            head = joiner.head()
        if not speech:
            try:
                chunk = head + joiner.body(transport.read_sentence(job_id, sentence))
            except FleetError:
                speech = yield from finished()
                if not speech:
                    raise
        if speech:
            if joined_file is None:
                stored = StoredAudio(speech.audio, speech.bytes, speech.format)
                joined_file = transport.read_audio(job_id, stored, bytes_yielded)
            size = len(head) + sentence.bytes
            while len(buffer) < size and (more := next(joined_file, b"")):
                buffer += more
            chunk = bytes(buffer[:size])
            del buffer[:size]
        bytes_yielded += len(chunk)
        if chunk:
            yield chunk
    if joined_file is not None:
        if buffer:
            yield bytes(buffer)
        yield from joined_file
    elif joiner and (tail := joiner.tail()):
        yield tail
