"""OpenAI's `languages`, a list of candidates, which the fleet's models can't take."""

from collections.abc import Sequence

from speechfleet.gateway.job_fields import IgnoredFields


def choose_language(language: str | None, languages: Sequence[str], ignored: IgnoredFields) -> str | None:
    """A job's one language. `languages` is used only if it has a single entry, and is otherwise reported as ignored."""
    if not language:
        language = languages[0] if len(languages) == 1 else None
    if languages and list(languages) != [language]:
        ignored.add("languages", "a job has one language, or detects it.")
    return language
