"""Texts from a file of lines, from JSON Lines, or from a folder. docs/index.md has the rules."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, NoReturn

DOCUMENTS = (".txt", ".text", ".md", ".markdown", ".rst")
MAX_BYTES = 1 << 30  # of all the texts that one command reads

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet")
_LINE_END = re.compile(r"\r?\r?\n|\r")  # str.splitlines would also cut at U+2028 and the like.
_LIKE_A_RECORD = re.compile(r'\{.*"text"\s*:.*')
_HOW_TO_WRITE_RECORDS = 'write one object on each line, as in {"id": "a", "text": "..."}'


class Record(NamedTuple):
    line: int  # from 1
    text: str
    fields: dict[str, object]  # those of a JSON object, apart from "text"


def read(path: Path, keeps_indents: bool = False) -> list[Record]:
    """A record for each line, so that rows match lines. In JSON Lines, blank ones do not count."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file with a text on each line")
    if path.suffix.lower() in _TABLES:
        raise ValueError(
            f"{path} is a table, and xpu does not read columns; save it as JSON Lines with one "
            'column named "text", or as a .txt file with only a text on each line'
        )
    indented = lines(path)
    stripped = [line.strip() for line in indented]
    if path.suffix.lower() in _JSON_LINES:
        return [_parsed(path, number, line) for number, line in enumerate(stripped, 1) if line]
    if _LIKE_A_RECORD.fullmatch(next(filter(None, stripped), "")):
        raise ValueError(
            f"{path} looks like JSON Lines, but its name makes it plain text; "
            "save it with the ending .jsonl"
        )
    plain = indented if keeps_indents else stripped
    return [Record(number, line, {}) for number, line in enumerate(plain, 1)]


def lines(path: Path) -> list[str]:
    with path.open("rb") as file:
        return lines_in(file, path)


def lines_in(file: BinaryIO, path: object) -> list[str]:
    """Without what editors differ in: byte order marks, line ends, and white space at the ends."""
    data = bytearray()
    while chunk := file.read(1 << 20):  # A pipe does not tell its size beforehand.
        data += chunk
        if len(data) > MAX_BYTES:
            raise ValueError(f"{path} has more than the limit of {MAX_BYTES} bytes; split it")
    try:
        # JSON's rule for telling UTF-8, UTF-16 and UTF-32 apart guesses at no legacy encoding.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path} is not {error.encoding.upper()} text: line {line} has the byte "
            f"{error.object[error.start]:#04x}; save it as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"{path} is no plain text: line {line} has a NUL byte; remove those, "
            "or save it as UTF-8 text"
        )
    text = text.rstrip()
    if not text:
        return []
    return [line.removeprefix("\ufeff").rstrip() for line in _LINE_END.split(text)]


def _parsed(path: Path, number: int, line: str) -> Record:
    if line.startswith("["):
        raise ValueError(
            f"line {number} of {path} starts a JSON array, which is not JSON Lines; "
            f"{_HOW_TO_WRITE_RECORDS}"
        )
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise ValueError(
            f"line {number} of {path} is not JSON ({cause}); {_HOW_TO_WRITE_RECORDS}"
        ) from None
    if isinstance(fields, str):
        return Record(number, fields, {})
    if not isinstance(fields, dict) or not isinstance(fields.get("text"), str):
        raise ValueError(
            f'line {number} of {path} has no string named "text"; {_HOW_TO_WRITE_RECORDS}'
        )
    return Record(number, fields.pop("text"), fields)


def files_below(folder: Path) -> Iterator[Path]:
    """Hidden ones and links to folders are left out."""

    def fail(error: OSError) -> NoReturn:
        """Else the files of a folder that cannot be read would seem to be gone."""
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(files) if not name.startswith(".")):
            if path.is_file():
                yield path
