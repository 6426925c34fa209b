"""The languages that a request may name, by Whisper's codes."""

from speechfleet.contract.names import suggest

_ENGLISH_NAMES = """
af:afrikaans am:amharic ar:arabic as:assamese az:azerbaijani ba:bashkir be:belarusian bg:bulgarian
bn:bengali bo:tibetan br:breton bs:bosnian ca:catalan cs:czech cy:welsh da:danish de:german el:greek
en:english es:spanish et:estonian eu:basque fa:persian fi:finnish fo:faroese fr:french gl:galician
gu:gujarati ha:hausa haw:hawaiian he:hebrew hi:hindi hr:croatian ht:haitian-creole hu:hungarian
hy:armenian id:indonesian is:icelandic it:italian ja:japanese jw:javanese ka:georgian kk:kazakh km:khmer
kn:kannada ko:korean la:latin lb:luxembourgish ln:lingala lo:lao lt:lithuanian lv:latvian mg:malagasy
mi:maori mk:macedonian ml:malayalam mn:mongolian mr:marathi ms:malay mt:maltese my:myanmar ne:nepali
nl:dutch nn:nynorsk no:norwegian oc:occitan pa:punjabi pl:polish ps:pashto pt:portuguese ro:romanian
ru:russian sa:sanskrit sd:sindhi si:sinhala sk:slovak sl:slovenian sn:shona so:somali sq:albanian
sr:serbian su:sundanese sv:swedish sw:swahili ta:tamil te:telugu tg:tajik th:thai tk:turkmen tl:tagalog
tr:turkish tt:tatar uk:ukrainian ur:urdu uz:uzbek vi:vietnamese yi:yiddish yo:yoruba yue:cantonese
zh:chinese
"""
_OTHER_NAMES = """
ca:valencian de:deutsch es:castilian es:español fa:farsi fr:français he:iw ht:haitian it:italiano
ja:日本語 jw:jv ko:한국어 my:burmese nl:flemish nl:nederlands no:nb no:norsk pa:panjabi pl:polski
pt:português ro:moldovan ru:русский si:sinhalese sl:slovene sv:svenska tl:fil tl:filipino tr:türkçe
uk:українська zh:cmn zh:mandarin zh:中文
"""
_PAIRS = [entry.split(":") for entry in (_ENGLISH_NAMES + _OTHER_NAMES).split()]
_CODES = {code: code for code, _ in _PAIRS} | {name: code for code, name in _PAIRS}

CODES = frozenset(_CODES.values())
NAMES = {entry.split(":")[0]: entry.split(":")[1].replace("-", " ") for entry in _ENGLISH_NAMES.split()}
WITHOUT_SPACES = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})


def language_code(language: str) -> str | None:
    """The code for `de`, `German` or `de-AT`. None, for `auto` or a blank, asks for detection."""
    name = "-".join(language.lower().replace("_", " ").split())
    if name in ("", "auto"):
        return None
    code = _CODES.get(name) or _CODES.get(name.partition("-")[0])
    if code is None:
        hint = suggest(name, _CODES, cutoff=0.7) or "; give a code or a name, such as 'de' or 'German'"
        raise ValueError(f"{language[:40]!r} is not a known language{hint}")
    return code
