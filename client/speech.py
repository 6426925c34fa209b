"""A speech job's audio, from storage: as it is made, or whole."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from speechfleet.client.storing import not_mounted
from speechfleet.contract.errors import FleetError
from speechfleet.contract.speech import Sentence
from speechfleet.store.joining import joiner_for
from speechfleet.store.outputs import read_sentence
from speechfleet.store.storage import open_stored, storing

_RUN_BYTES = 2**20


def stream_audio(sentences: Iterator[Sentence], whole: Callable[[], str | None]) -> Iterator[bytes]:
    """`whole` gives the job's file once it has succeeded. The sentences' own files go then, and it takes over."""
    if (first := next(sentences, None)) is None:
        return
    _check_mounted(first.url)
    joiner, given, url = joiner_for(first.format, first.sample_rate), 0, whole()
    head = joiner.head()
    with ExitStack() as stack:
        file: IO[bytes] | None = None
        for sentence in chain([first], sentences):
            try:
                run = b"" if url else head + joiner.body(read_sentence(sentence))
            except FleetError:
                if not (url := whole()):
                    raise
            if url:
                with storing("read", url):
                    file = file or stack.enter_context(open_stored(url))
                    file.seek(given)
                    run = file.read(len(head) + sentence.bytes)
            head, given = b"", given + len(run)
            if run:
                yield run
    yield from read_audio(url, given) if url else filter(None, [joiner.tail()])


def read_audio(url: str, start: int = 0) -> Iterator[bytes]:
    _check_mounted(url)
    with storing("read", url), open_stored(url) as file:
        file.seek(start)
        yield from iter(partial(file.read, _RUN_BYTES), b"")


def _check_mounted(url: str) -> None:
    storage = url.rpartition("/outputs/")[0]
    if storage.startswith("/") and not Path(storage).is_dir():
        raise not_mounted(storage)
