"""A speech job's audio, from storage: as it is made, or whole."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from speechfleet.client.uploads import not_mounted
from speechfleet.contract.errors import FleetError
from speechfleet.contract.results import Speech
from speechfleet.contract.speech import Sentence
from speechfleet.store.files.joining import joiner_for
from speechfleet.store.files.outputs import damaged, read_sentence
from speechfleet.store.files.storage import open_stored, storage_errors
from speechfleet.store.redis.waits import Operation, Wait

_CHUNK_BYTES = 2**20


def stream_audio(
    sentences: Iterator[Sentence | Wait], finished: Callable[[], Operation[Speech | None]]
) -> Iterator[bytes | Wait]:
    """`finished` returns the job's result once it has succeeded.

    The sentences' files are deleted soon after that, so the rest is read from the joined file.
    """
    joiner, speech, file, given = None, None, None, 0
    with ExitStack() as stack:
        for sentence in sentences:
            if isinstance(sentence, Wait):
                yield sentence
                continue
            head = b""
            if joiner is None:
                _check_mounted(sentence.url)
                joiner, speech = joiner_for(sentence.format, sentence.sample_rate), (yield from finished())
                head = joiner.head()
            try:
                chunk = b"" if speech else head + joiner.body(read_sentence(sentence))
            except FleetError:
                if not (speech := (yield from finished())):
                    raise
            if speech:
                with storage_errors("read", speech.audio):
                    file = file or stack.enter_context(open_stored(speech.audio))
                    file.seek(given)
                    chunk = file.read(len(head) + sentence.bytes)
            given += len(chunk)
            if chunk:
                yield chunk
    if joiner:
        yield from read_audio(speech, given) if speech else filter(None, [joiner.tail()])


def read_audio(speech: Speech, start: int = 0) -> Iterator[bytes]:
    _check_mounted(url := speech.audio)
    with storage_errors("read", url), open_stored(url) as file:
        if file.seek(0, io.SEEK_END) != speech.bytes:
            raise damaged(url)
        file.seek(start)
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")


def _check_mounted(url: str) -> None:
    storage = url.rpartition("/outputs/")[0]
    if storage.startswith("/") and not Path(storage).is_dir():
        raise not_mounted(storage)
