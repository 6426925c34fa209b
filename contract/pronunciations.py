"""The `pronunciations` field: for each word a respelling, or IPA between slashes."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from speechfleet.contract.limits import MAX_PRONUNCIATIONS, MAX_READING_CHARACTERS


def _tidy(given: dict[str, str]) -> dict[str, str]:
    tidied = {" ".join(word.split()): " ".join(said.split()) for word, said in given.items()}
    for word, said in tidied.items():
        if not (word and said.strip("/ ")):
            raise ValueError(f"{word[:40]!r} = {said[:40]!r} needs a word, and a way to say it")
        if max(len(word), len(said)) > MAX_READING_CHARACTERS:
            raise ValueError(
                f"a word and the way to say it may each have {MAX_READING_CHARACTERS} characters"
            )
        if said.startswith("/") != said.endswith("/"):
            raise ValueError(f"the IPA for {word[:40]!r} needs a slash at each end")
    return tidied


def _none_as_empty(given: Any) -> Any:
    return {} if given is None else given


Pronunciations = Annotated[
    dict[str, str],
    Field(max_length=MAX_PRONUNCIATIONS),
    AfterValidator(_tidy),
    BeforeValidator(_none_as_empty),
]
