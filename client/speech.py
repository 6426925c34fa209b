"""A speech job's audio, from storage: as it is made, or whole."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from speechfleet.client.storing import not_mounted
from speechfleet.contract.errors import FleetError
from speechfleet.contract.results import Speech
from speechfleet.contract.speech import Sentence
from speechfleet.store.joining import joiner_for
from speechfleet.store.outputs import damaged, read_sentence
from speechfleet.store.storage import open_stored, storing

_RUN_BYTES = 2**20


def stream_audio(sentences: Iterator[Sentence], whole: Callable[[], Speech | None]) -> Iterator[bytes]:
    """`whole` gives the job's result once it has succeeded. The sentences' files then go, and its own serves."""
    if (first := next(sentences, None)) is None:
        return
    _check_mounted(first.url)
    joiner, given, speech = joiner_for(first.format, first.sample_rate), 0, whole()
    head = joiner.head()
    with ExitStack() as stack:
        file: IO[bytes] | None = None
        for sentence in chain([first], sentences):
            try:
                run = b"" if speech else head + joiner.body(read_sentence(sentence))
            except FleetError:
                if not (speech := whole()):
                    raise
            if speech:
                with storing("read", speech.audio):
                    file = file or stack.enter_context(open_stored(speech.audio))
                    file.seek(given)
                    run = file.read(len(head) + sentence.bytes)
            head, given = b"", given + len(run)
            if run:
                yield run
    yield from read_audio(speech, given) if speech else filter(None, [joiner.tail()])


def read_audio(speech: Speech, start: int = 0) -> Iterator[bytes]:
    _check_mounted(url := speech.audio)
    with storing("read", url), open_stored(url) as file:
        if file.seek(0, io.SEEK_END) != speech.bytes:
            raise damaged(url)
        file.seek(start)
        yield from iter(partial(file.read, _RUN_BYTES), b"")


def _check_mounted(url: str) -> None:
    storage = url.rpartition("/outputs/")[0]
    if storage.startswith("/") and not Path(storage).is_dir():
        raise not_mounted(storage)
