"""Reading texts as people save them."""

from pathlib import Path

import pytest

from xpu.files import texts
from xpu.files.texts import Record

LINES = "Rain is due.\n\nÉté\u2028雨\n"
RECORDS = '{"id": 7, "text": "Été"}\n\n"bare"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \t\n", "\r\r\n"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, end):
    for name, text, expected in (
        ("a.txt", LINES, [(1, "Rain is due.", {}), (2, "", {}), (3, "Été\u2028雨", {})]),
        ("a.JSONL", RECORDS, [(1, "Été", {"id": 7}), (3, "bare", {})]),
    ):
        for whole in (text, text[:-1], text + "\n\n"):
            (tmp_path / name).write_bytes(whole.replace("\n", end).encode(encoding))
            assert texts.read(tmp_path / name) == [Record(*fields) for fields in expected]


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b" \r\n\r\n"])
def test_an_empty_file_has_no_texts(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    assert texts.read(tmp_path / "a.txt") == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\ncafé\n".encode("cp1252"), "line 2 has the byte 0xe9; save it as UTF-8"),
        ("a.txt", b"PK\x03\x04\0\0", "no plain text"),
        ("a.txt", b"one\ntwo\0\n", "line 2 has a NUL byte"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 of .* is not JSON"),
        ("a.json", b'[{"text": "a"}]', "line 1 of .* starts a JSON array"),
        ("a.json", b'[\n  {"text": "a"}\n]', "line 1 of .* starts a JSON array"),
        ("a.jsonl", b'{"body": "a"}', 'no string named "text"'),
        ("a.CSV", b"id,text\n1,rain\n", "a.CSV is a table, .* save it as JSON Lines"),
        ("a.csv", "id;text\n1;café\n".encode("cp1252"), "is a table"),
        ("a.xlsx", b"PK\x03\x04\0\0", "is a table"),
        ("a.jsonl.txt", RECORDS.encode(), "looks like JSON Lines, .* the ending .jsonl"),
        ("a", b"\r\n  " + RECORDS.encode(), "looks like JSON Lines"),
        pytest.param("a.jsonl", b'{"a":' * 10**5, "is not JSON", id="deep"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        texts.read(tmp_path / name)


def test_plain_lines_may_have_commas_tabs_and_braces(tmp_path):
    lines = ["Rain, then sun", "wind\tand hail", '{"text": "as it is"}']
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert [record.text for record in texts.read(tmp_path / "a.txt")] == lines


def test_a_folder_gives_its_visible_files(tmp_path):
    for name in ("b.txt", "a.MD", "c/d.md", "e.png", ".git/f.txt", "._b.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "broken.md").symlink_to("nowhere")
    names = [path.relative_to(tmp_path).as_posix() for path in texts.files_below(tmp_path)]
    assert names == ["a.MD", "b.txt", "e.png", "c/d.md"]


def test_a_source_with_no_end_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(texts, "MAX_BYTES", 3 << 20)
    with pytest.raises(ValueError, match="/dev/zero has more than the limit of 3145728 bytes"):
        texts.read(Path("/dev/zero"))
