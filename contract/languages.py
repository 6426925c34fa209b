"""The languages that a request may name: those of ISO 639-1 by code or name, and others by three letters."""

import re

from speechfleet.contract.names import suggest

#: Javanese is `jw`, as in Whisper, although ISO 639-1 has `jv`.
_ENGLISH_NAMES = """
aa:afar ab:abkhazian ae:avestan af:afrikaans ak:akan am:amharic an:aragonese ar:arabic as:assamese av:avaric
ay:aymara az:azerbaijani ba:bashkir be:belarusian bg:bulgarian bi:bislama bm:bambara bn:bengali bo:tibetan
br:breton bs:bosnian ca:catalan ce:chechen ch:chamorro co:corsican cr:cree cs:czech cu:church-slavic
cv:chuvash cy:welsh da:danish de:german dv:divehi dz:dzongkha ee:ewe el:greek en:english eo:esperanto
es:spanish et:estonian eu:basque fa:persian ff:fulah fi:finnish fj:fijian fo:faroese fr:french
fy:western-frisian ga:irish gd:scottish-gaelic gl:galician gn:guarani gu:gujarati gv:manx ha:hausa
haw:hawaiian he:hebrew hi:hindi ho:hiri-motu hr:croatian ht:haitian-creole hu:hungarian hy:armenian
hz:herero ia:interlingua id:indonesian ie:interlingue ig:igbo ii:sichuan-yi ik:inupiaq io:ido is:icelandic
it:italian iu:inuktitut ja:japanese jw:javanese ka:georgian kg:kongo ki:kikuyu kj:kuanyama kk:kazakh
kl:kalaallisut km:khmer kn:kannada ko:korean kr:kanuri ks:kashmiri ku:kurdish kv:komi kw:cornish ky:kirghiz
la:latin lb:luxembourgish lg:ganda li:limburgan ln:lingala lo:lao lt:lithuanian lu:luba-katanga lv:latvian
mg:malagasy mh:marshallese mi:maori mk:macedonian ml:malayalam mn:mongolian mr:marathi ms:malay mt:maltese
my:myanmar na:nauru nd:north-ndebele ne:nepali ng:ndonga nl:dutch nn:nynorsk no:norwegian nr:south-ndebele
nv:navajo ny:chichewa oc:occitan oj:ojibwa om:oromo or:oriya os:ossetian pa:punjabi pi:pali pl:polish
ps:pashto pt:portuguese qu:quechua rm:romansh rn:rundi ro:romanian ru:russian rw:kinyarwanda sa:sanskrit
sc:sardinian sd:sindhi se:northern-sami sg:sango si:sinhala sk:slovak sl:slovenian sm:samoan sn:shona
so:somali sq:albanian sr:serbian ss:swati st:southern-sotho su:sundanese sv:swedish sw:swahili ta:tamil
te:telugu tg:tajik th:thai ti:tigrinya tk:turkmen tl:tagalog tn:tswana to:tonga tr:turkish ts:tsonga
tt:tatar tw:twi ty:tahitian ug:uighur uk:ukrainian ur:urdu uz:uzbek ve:venda vi:vietnamese vo:volapük
wa:walloon wo:wolof xh:xhosa yi:yiddish yo:yoruba yue:cantonese za:zhuang zh:chinese zu:zulu
"""
_OTHER_NAMES = """
ca:valencian de:deutsch es:castilian es:español fa:farsi fr:français he:iw ht:haitian it:italiano
ja:日本語 jw:jv ko:한국어 my:burmese nl:flemish nl:nederlands no:nb no:norsk pa:panjabi pl:polski
pt:português ro:moldovan ru:русский si:sinhalese sl:slovene sv:svenska tl:fil tl:filipino tr:türkçe
uk:українська zh:cmn zh:mandarin zh:中文
"""
_PAIRS = [entry.split(":") for entry in (_ENGLISH_NAMES + _OTHER_NAMES).split()]
_CODES = {code: code for code, _ in _PAIRS} | {name: code for code, name in _PAIRS}

NAMES = {entry.split(":")[0]: entry.split(":")[1].replace("-", " ") for entry in _ENGLISH_NAMES.split()}
WITHOUT_SPACES = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})


def language_code(language: str) -> str | None:
    """The code for a language given as `de`, `German` or `de-AT`. `auto` or a blank gives None, to detect it."""
    name = "-".join(language.lower().replace("_", " ").split())
    if name in ("", "auto"):
        return None
    code = _CODES.get(name) or _CODES.get(name.partition("-")[0])
    if code is None and re.fullmatch("[a-z]{3}", name):
        return name
    if code is None:
        hint = suggest(name, _CODES, cutoff=0.7) or "; give a code or a name, such as 'de' or 'German'"
        raise ValueError(f"{language[:40]!r} is not a known language{hint}")
    return code
