import shutil

import pytest

from xpu.backends import cache
from xpu.runtime import sources


class Compiler:
    def __init__(self, identity="a compiler, its flags and its target"):
        self.identity, self.compiles = identity, 0

    def compile(self, source):
        self.compiles += 1
        return f"{self.identity}: {source}".encode()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XPU_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def test_a_source_is_compiled_once_for_each_identity():
    first, again, other = Compiler(), Compiler(), Compiler("another")
    binaries = [cache.compiled(compiler, "source") for compiler in (first, again, other)]
    assert [compiler.compiles for compiler in (first, again, other)] == [1, 0, 1]
    assert binaries[0] == binaries[1] != binaries[2]


def test_a_change_in_an_included_header_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "ROOT", shutil.copytree(sources.ROOT, tmp_path / "kernels"))
    compiler, header = Compiler(), sources.ROOT / "xpu" / "convert.h"
    assert b"126.0f" not in cache.compiled(compiler, sources.assemble("prelude.h", {}))
    header.write_text(header.read_text().replace("127.0f", "126.0f"))
    assert b"126.0f" in cache.compiled(compiler, sources.assemble("prelude.h", {}))


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[::-1]])
def test_a_damaged_entry_is_compiled_again_and_mended(folder, damage):
    compiler = Compiler()
    right = cache.compiled(compiler, "source")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [cache.compiled(compiler, "source") for _ in range(2)] == [right, right]
    assert compiler.compiles == 2


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert cache.compiled(Compiler("x"), "source") == b"x: source"


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def fill_up(path, entry):
        with path.open("wb") as file:
            file.write(entry[:5])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(folder), "write_bytes", fill_up)
    assert cache.compiled(Compiler("x"), "source") == b"x: source"
    assert list(folder.iterdir()) == []
