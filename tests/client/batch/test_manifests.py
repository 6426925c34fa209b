import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from speechfleet.client.batch.manifests import read_manifest
from speechfleet.client.batch.row_requests import RequestBuilder
from speechfleet.client.batch.rows import SourceRow, escape_cell, unescape_cell
from speechfleet.client.batch.tables import read_table
from speechfleet.contract import FleetError
from speechfleet.contract.kinds import describe_kind
from speechfleet.contract.settings import AdmissionSettings
from speechfleet.store.fleet.config import FleetConfig

CLEAN = 'audio,language,note\ncafé.wav,fr,"a, b; c"\nb.wav,,\n'
CELLS = [{"audio": "café.wav", "language": "fr", "note": "a, b; c"}, {"audio": "b.wav"}]


def rows(data, name="list.csv"):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return list(read_manifest(str(Path(name).absolute())))


def build(cells, **options):
    units = {"asr": "whisper", "tts": "piper", "llm": "llm", "echo": "function", "align": "ctc"}
    units = {name: describe_kind(kind) for name, kind in units.items()}
    builder = RequestBuilder(
        str(Path.cwd()), FleetConfig(units, "/s", True, AdmissionSettings()), options, "low"
    )
    row = SourceRow(2, cells)
    return builder.build(row, builder.request_type(row))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        *(CLEAN.encode(each) for each in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").strip(),
        'sep=;\naudio;language;note\ncafé.wav;fr;"a, b; c"\nb.wav;;\n',
        "audio\tlanguage\tnote\ncafé.wav\tfr\ta, b; c\nb.wav\n",
        f"Calls, of May; the audio,,\n,,\n\n{CLEAN}\n,,\n  \n",
        f"Audio,,\n{CLEAN}",
        f"Source,Audio\n{CLEAN}",
        f"{{draft}}\n{CLEAN}",
        f'"Calls\nof May"\n{CLEAN}',
        ' AUDIO , Language\xa0,note,,\n café.wav , fr, "a, b; c" ,,\n b.wav\n',
        CLEAN.replace("b.wav", "audio,language,note\nb.wav"),
        "\n".join(map(json.dumps, CELLS)),
        '\ufeff\n{" Audio": "café.wav", "LANGUAGE": "fr", "note": "a, b; c"}\r\n\r\n'
        '{"audio": "b.wav", "language": null}',
    ],
)
def test_manifest_as_people_save_it_reads_like_a_clean_one(data):
    assert [(row.cells, row.fault) for row in rows(data)] == [(each, None) for each in CELLS]


@pytest.mark.parametrize(("name", "encoding"), [("Muñoz", "cp1252"), ("Łódź", "cp1250"), ("Иван", "cp1251")])
def test_row_in_a_code_page_fails_alone_and_names_the_remedy(name, encoding):
    plain, coded = rows(f"audio,note\na.wav,Ann\nb.wav,{name}\n".encode(encoding))
    assert plain.fault is None
    assert "CSV UTF-8" in coded.fault[1]


def test_heading_in_a_code_page_fails_its_rows():
    assert "CSV UTF-8" in rows("audio,año\na.wav,1\n".encode("cp1252"))[0].fault[1]


def test_one_bad_byte_leaves_the_other_rows_right():
    found = rows("text\nGrüße\n".encode() + b"caf\xe9\n")
    assert found[0].cells == {"text": "Grüße"}
    assert found[1].fault


@pytest.mark.parametrize("head", ["text\n", "text\tvoice\n"])
def test_commas_and_quotes_are_text_where_they_part_nothing(head):
    lines = ["Well, audio, and more.", '"Hello," he said.', '"Half open', "Define: language, format, text"]
    assert [row.cells["text"] for row in rows(head + "\n".join(lines))] == lines


def test_ambiguous_row_fails_alone_with_its_number_in_the_spreadsheet():
    found = rows('Title\naudio,note\na.wav,"two\nlines"\n\nb.wav,x,y\nc.wav,"open\nd.wav,z\n')
    assert [(row.number, row.fault and row.fault[1][:19]) for row in found] == [
        (3, None),
        (5, "The row has 3 cells"),
        (6, "The row's quotes do"),
        (7, None),
    ]
    found = rows('{"audio": "a"}\n{"audio": \n[1]\n{"audio": "a", "Audio": "b"}\n{"audio": "c"}')
    assert [row.number for row in found if row.fault] == [2, 3, 4]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ("", "it is empty"),
        ("file,language\na.wav,en", "no column named audio.*'file,language'"),
        ("Title\naudio,Note,note\n", "row 2 has two columns named 'note'"),
        (b"PK\x03\x04", "Save it as CSV"),
        (b"RIFF\0\0\0\0WAVE", "not a text file"),
        ('[\n {"audio": "a"}]', "one object on each line"),
    ],
)
def test_what_is_no_manifest_is_refused_whole(data, reason):
    with pytest.raises(
        FleetError, match=f"invalid_request: .*list.csv can't be used as a manifest: .*{reason}"
    ):
        rows(data)


def test_cells_become_fields_and_the_others_metadata():
    cells = {
        "audio": "x\\a.wav",
        "words": "WAHR",
        "keywords": "a; b",
        "num_speakers": "2",
        "priority": "High",
    }
    found = build(cells | {"Caller": "007", "text": "said", "metadata": '{"n": 1}'}, language="de", speed=2)
    assert (found.audio, found.priority) == (str(Path("x/a.wav").absolute()), "high")
    assert found.request.model_dump(exclude_defaults=True, exclude={"audio"}) == {
        "metadata": {"Caller": "007", "text": "said", "n": 1},
        "num_speakers": 2,
        "language": "de",
        "keywords": ["a", "b"],
        "words": True,
    }
    assert build({"text": "Hi", "speed": "1,25"}, speed=2).request.speed == 1.25
    assert build({"text": "Hi"}, unit="llm").request.prompt == "Hi"
    assert build({"text": "Hi", "prompt": "Shorten:"}, unit="llm").request.prompt == "Shorten:\n\nHi"
    assert build({"audio": "a", "text": "Hi", "unit": "align"}).request.task == "speechfleet.align"
    assert [build({"payload": each}, unit="echo").request.payload for each in ("[1]", "word")] == [
        [1],
        "word",
    ]


def test_damage_and_stray_quotes_cost_no_other_row():
    found = rows("text\ncafé\nnaïve\nbad".encode() + b"\xc3")
    assert [(row.cells["text"][:5], bool(row.fault)) for row in found[:2]] == [
        ("café", False),
        ("naïve", False),
    ]
    assert "is damaged" in found[2].fault[1]
    assert [row.cells["voice"] for row in rows('text\tvoice\n"Stop\ta\nGo\tb\n12"\tc\n')] == ["a", "b", "c"]
    assert rows("audio,error_code\na,'-5")[0].cells == {"audio": "a", "error_code": "'-5"}


def test_heading_may_have_several_lines():
    (row,) = rows('"Name of\ncaller";audio\nAnn;a.wav\n')
    assert (row.number, row.cells) == (2, {"Name of\ncaller": "Ann", "audio": "a.wav"})


def test_rows_that_each_leave_a_quote_open_fail_one_by_one_in_linear_time():
    found = rows("audio,note\n" + 'a.wav","x\n' * 30_000)
    assert [row.number for row in found if row.fault] == list(range(2, 30_002))


def test_json_lines_keep_their_types():
    (row,) = rows('{"unit": "echo", "payload": "7", "n": 7, "tags": ["a"], "metadata": {"m": true}}')
    request = build(row.cells).request
    assert (request.payload, request.metadata) == ("7", {"n": 7, "tags": ["a"], "m": True})


cell = st.text("a ,;\t\"'\n=-é", max_size=6)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(cell, cell), max_size=4), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_saves_is_read_back(table, delimiter):
    assume(not (delimiter == "\t" and any({"\t", "\n"} <= set(each) for row in table for each in row)))
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(
        [("audio", "x"), *table]
    )
    cells = (
        {name: each.strip() for name, each in zip(("audio", "x"), row, strict=True) if each.strip()}
        for row in table
    )
    assert [row.cells for row in read_table(io.StringIO(text.getvalue()))] == list(filter(None, cells))
    assert all(
        unescape_cell(escape_cell(each)) == each and escape_cell(each)[:1] not in tuple("=-\t")
        for row in table
        for each in row
    )


@settings(derandomize=True, database=None, max_examples=200, deadline=None)
@given(st.lists(st.text('a ,;\t"', max_size=5), max_size=6), st.sampled_from(",;\t"))
def test_no_line_is_lost_or_doubled_whatever_its_quotes(ends, delimiter):
    lines = [f"audio{delimiter}x\n", *(f"{number}{end}\n" for number, end in enumerate(ends))]
    kept = "".join(cell for row in read_table(iter(lines)) for cell in (*row.cells.values(), *row.extra))
    assert list(filter(str.isdigit, kept)) == list(map(str, range(len(ends))))
