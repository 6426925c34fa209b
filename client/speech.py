"""A speech job's audio as it is made."""

from collections.abc import Callable, Iterator

from speechfleet.client.transports.base import Transport
from speechfleet.contract.errors import FleetError
from speechfleet.contract.results import Speech
from speechfleet.contract.speech import Sentence
from speechfleet.store.files.joining import joiner_for
from speechfleet.store.redis.waits import Operation, Wait


def stream_audio(
    transport: Transport,
    job_id: str,
    sentences: Iterator[Sentence | Wait],
    finished: Callable[[], Operation[Speech | None]],
) -> Iterator[bytes | Wait]:
    """A chunk for each sentence. `finished` returns the job's result once it has succeeded.

    The sentences' files are deleted soon after that, so the rest is read from the joined file.
    """
    joiner, speech, joined, unread, given = None, None, None, bytearray(), 0
    for sentence in sentences:
        if isinstance(sentence, Wait):
            yield sentence
            continue
        head = b""
        if joiner is None:
            joiner, speech = joiner_for(sentence.format, sentence.sample_rate), (yield from finished())
            head = joiner.head()
        try:
            chunk = b"" if speech else head + joiner.body(transport.read_sentence(job_id, sentence))
        except FleetError:
            if not (speech := (yield from finished())):
                raise
        if speech:
            joined, size = joined or transport.read_audio(job_id, speech, given), len(head) + sentence.bytes
            while len(unread) < size and (more := next(joined, b"")):
                unread += more
            chunk = bytes(unread[:size])
            del unread[:size]
        given += len(chunk)
        if chunk:
            yield chunk
    if joiner:
        yield from filter(None, [bytes(unread) if joined else joiner.tail()])
        yield from joined or ()
