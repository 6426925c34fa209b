"""Naming the language that a text is in."""

from collections.abc import Sequence

from py3langid.langid import MODEL_FILE, LanguageIdentifier

#: A word or two fit many languages, and most such transcripts are English.
_ENGLISH_WEIGHT = 3
#: A long text is judged by this many stretches, each of this many characters.
_STRETCHES, _CHARACTERS = 40, 500


class LanguageNamer:
    def __init__(self, languages: Sequence[str] | None) -> None:
        """With no `languages`, it may name any."""
        self._languages, self._identifier = languages, None
        if languages is None or len(languages) > 1:
            whole = LanguageIdentifier.from_model_file(MODEL_FILE)
            whole.set_languages(set(languages or ()) & set(whole.labels) or None)
            # A new one, which doesn't keep the other languages' tables.
            tables = (whole.nb_ptc, whole.nb_pc, whole.nb_classes, whole.tk_nextmove, whole.tk_output)
            self._identifier = LanguageIdentifier(*tables, norm_probs=True, tk_row=whole.tk_row)

    def __call__(self, text: str) -> str | None:
        """The one that most of the text is in."""
        if not text or self._identifier is None:
            return self._languages[0] if text and self._languages else None
        totals: dict[str, float] = {}
        for start in range(0, len(text), max(_CHARACTERS, len(text) // _STRETCHES)):
            for code, probability in self.probabilities(stretch := text[start : start + _CHARACTERS]).items():
                weight = _ENGLISH_WEIGHT if code == "en" and len(text) < _CHARACTERS else 1
                totals[code] = totals.get(code, 0) + weight * probability * len(stretch)
        return max(totals, key=totals.__getitem__)

    def probabilities(self, text: str) -> dict[str, float]:
        return dict(self._identifier.rank(text)) if self._identifier else {}
