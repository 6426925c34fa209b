"""Detecting the language of a text."""

from collections.abc import Sequence

#: English's probability is multiplied by this in a short text, since a word or two fit many languages and are usually
#: English.
_ENGLISH_WEIGHT = 3
#: A long text is judged by about this many evenly spaced samples.
_MAX_SAMPLES = 40
_SAMPLE_CHARACTERS = 500
#: A text with fewer letters contradicts no language. They are counted in UTF-8 bytes, so that CJK counts for more.
_MIN_LETTER_BYTES = 20
#: To contradict a language, another needs this probability, and these odds against it.
_MIN_PROBABILITY, _MIN_ODDS = 0.6, 300


class TextLanguageDetector:
    def __init__(self, languages: Sequence[str] | None) -> None:
        """`languages` limits the candidates. None allows every language that py3langid knows."""
        from py3langid.langid import MODEL_FILE, LanguageIdentifier

        self._languages = languages
        self._identifier = None
        if languages is None or len(languages) > 1:
            full = LanguageIdentifier.from_model_file(MODEL_FILE)
            full.set_languages(set(languages or ()) & set(full.labels) or None)
            # Rebuild the identifier from the tables of the chosen languages, so that the others' tables are freed.
            tables = (full.nb_ptc, full.nb_pc, full.nb_classes, full.tk_nextmove, full.tk_output)
            self._identifier = LanguageIdentifier(*tables, norm_probs=True, tk_row=full.tk_row)

    def __call__(self, text: str) -> str | None:
        """The language that most of the text is in."""
        if not text:
            return None
        if self._identifier is None:
            return self._languages[0] if self._languages else None
        totals: dict[str, float] = {}
        for start in range(0, len(text), max(_SAMPLE_CHARACTERS, len(text) // _MAX_SAMPLES)):
            sample = text[start : start + _SAMPLE_CHARACTERS]
            for code, probability in self.probabilities(sample).items():
                weight = _ENGLISH_WEIGHT if code == "en" and len(text) < _SAMPLE_CHARACTERS else 1
                totals[code] = totals.get(code, 0) + weight * probability * len(sample)
        return max(totals, key=totals.__getitem__)

    def contradicts(self, text: str, language: str) -> str | None:
        """The language of the text's start, if that is clearly another than `language`."""
        sample = text[:_SAMPLE_CHARACTERS]
        probabilities = self.probabilities(sample)
        if not probabilities or len("".join(filter(str.isalpha, sample)).encode()) < _MIN_LETTER_BYTES:
            return None
        found = max(probabilities, key=probabilities.__getitem__)
        is_clear = probabilities[found] > max(_MIN_PROBABILITY, _MIN_ODDS * probabilities.get(language, 1))
        return found if is_clear else None

    def probabilities(self, text: str) -> dict[str, float]:
        return dict(self._identifier.rank(text)) if self._identifier else {}
