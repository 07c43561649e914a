"""`xpu quantize` and `xpu search`, on files as people save them."""

import io
import json
import os
import pickle
import random
import signal
import sys
import time

import numpy as np
import pytest
import safetensors.numpy

import xpu
from tests.support import programs
from tests.support.compare import assert_same
from xpu import cli
from xpu.cli import quantize, search
from xpu.core.dtypes import to_numpy
from xpu.files import matrices
from xpu.verification.inputs import integers

BYTES = integers((50, 24), "uint8", 1)
X = BYTES.astype(np.float32)  # Every float type holds these exactly.


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def vecs(rows, order="<"):
    length = np.array(len(rows[0]), f"{order}i4").tobytes()
    return b"".join(length + row.tobytes() for row in rows)


def tensors(**arrays):
    return safetensors.numpy.save(arrays)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, cpu):
    """Runs a command in an empty folder, and gives its output, or its one line of error."""

    def command(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["xpu", *arguments, "--device", cpu.id])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        out, err = capsys.readouterr()
        assert (exit.value.code, len(err.splitlines())) == ((2, 1) if fails else (0, 0)), err
        return err if fails else out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(quantize, "_BLOCK_ELEMENTS", 500)
    monkeypatch.setattr(search, "_BLOCK_BYTES", 500)
    monkeypatch.setattr(search, "_QUERIES_AT_ONCE", 20)
    return command


GOOD = {
    "a.npy": npy(X),
    "half.npy": npy(X.astype("f2")),
    "brain.npy": npy(X.astype(to_numpy("bfloat16"))),
    "Fortran, big-endian.NPY": npy(np.asfortranarray(X, ">f8")),
    "é ü.SafeTensors": tensors(any=X.astype(to_numpy("bfloat16"))),
    "a.fvecs": vecs(X),
    "big.FVECS": vecs(X.astype(">f4"), ">"),
    "a.bvecs": vecs(BYTES),
}


@pytest.mark.parametrize("name", GOOD)
def test_every_form_gives_the_same_file_and_results(run, tmp_path, name):
    (tmp_path / name).write_bytes(GOOD[name])
    assert "50 x 24" in run("quantize", name, "out.safetensors")
    corpus = xpu.reference.quantize_dynamic(X)
    assert_same(xpu.load("out.safetensors"), corpus)
    lines = run("search", "out.safetensors", name, "-k", "3", "--json").splitlines()
    results = [[json.loads(line)[key] for line in lines] for key in ("scores", "indices")]
    assert_same((np.float32(results[0]), np.int64(results[1])), xpu.reference.search(X, corpus, 3))


@pytest.mark.parametrize("name", ["corpus.safetensors", "queries.npy"])
@pytest.mark.parametrize("change", ["truncated", "overwritten", "backdated", "renamed over"])
def test_a_search_whose_file_changes_ends_with_an_error(run, tmp_path, monkeypatch, name, change):
    xpu.save("corpus.safetensors", xpu.reference.quantize_dynamic(np.tile(X, (8, 1))))
    np.save("queries.npy", X)
    arguments = "search", "corpus.safetensors", "queries.npy"
    expected, path = run(*arguments), tmp_path / name
    status, zeros = path.stat(), bytes(path.stat().st_size)
    time.sleep(0.02)  # A file's times advance in ticks.

    def change_and_search(*args, **kwargs):
        if change == "renamed over":
            (tmp_path / "new").write_bytes(zeros)
            os.replace("new", path)
        else:
            path.write_bytes(b"" if change == "truncated" else zeros)
        if change == "backdated":
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        return xpu.reference.search(*args, metric=kwargs["metric"])

    monkeypatch.setattr(xpu, "search", change_and_search)
    if change == "renamed over":
        assert run(*arguments) == expected
    else:
        assert f"{name} changed while it was being read" in run(*arguments, fails=True)


def test_quantize_writes_nothing_if_its_input_changes(run, tmp_path, monkeypatch):
    np.save("x.npy", X)
    monkeypatch.setattr(quantize._ErrorReport, "add", lambda *_: os.truncate("x.npy", 0))
    assert "x.npy changed while" in run("quantize", "x.npy", "out.safetensors", fails=True)
    assert os.listdir() == ["x.npy"]


@pytest.mark.parametrize(
    "corpus",
    [
        xpu.reference.quantize_dynamic(X, per="tensor"),
        xpu.reference.quantize_dynamic(X[3]),
        xpu.Quantized(BYTES.view(np.int8), np.ones(1, np.float32), 0),
        xpu.reference.quantize_dynamic(X, block_size=8, dtype="uint8"),
    ],
)
def test_blocks_hold_the_rows_of_any_saved_matrix(tmp_path, corpus):
    xpu.save(tmp_path / "c.safetensors", corpus)
    with matrices.open_matrix(tmp_path / "c.safetensors", None, "--tensor") as file:
        blocks = [xpu.reference.dequantize(block.rows) for block in file.blocks(20)]
    assert_same(np.concatenate(blocks), np.atleast_2d(xpu.reference.dequantize(corpus)))


def test_a_single_vector_and_plain_codes_in_a_table(run, tmp_path):
    (tmp_path / "base.bvecs").write_bytes(vecs(BYTES))
    np.save("one.npy", BYTES[37])
    table = run("search", "base.bvecs", "one.npy", "-k", "1", "--metric", "l2")
    assert table.split() == ["query", "rank", "index", "score", "0", "1", "37", "0"]


def test_a_table_has_one_head_and_every_digit_however_narrow_the_terminal(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    xpu.save("c.safetensors", corpus := xpu.reference.quantize_dynamic(X * 1e-9))
    np.save("q.npy", -X)
    lines = run("search", "c.safetensors", "q.npy", "-k", "3").splitlines()
    assert len({*map(len, lines)}) == 1
    query, rank, index, score = np.loadtxt(lines[1:]).T.reshape(4, 50, 3)
    assert np.array_equal([query, rank - 1], np.indices((50, 3)))
    assert_same((np.float32(score), np.int64(index)), xpu.reference.search(-X, corpus, 3))


def test_quantize_reports_error_and_non_finite_rows_and_json_stays_valid(run):
    np.save("x.npy", np.float32([[127, 0.5], [np.nan, 1], [0, 0], [1, np.inf]]))
    report = run("quantize", "x.npy", "out.safetensors")
    assert "Relative error: 0.39%" in report
    assert "Non-finite rows: 2 (1, 3)" in report
    first = run("search", "out.safetensors", "x.npy", "--json").splitlines()[0]
    assert json.loads(first) == {"indices": [0, 2, 1, 3], "scores": [127**2, 0, None, None]}


def test_one_of_several_tensors_is_chosen_by_name(run, tmp_path):
    (tmp_path / "m.safetensors").write_bytes(tensors(a=X[:2], b=X))
    assert "--tensor NAME from: 'a', 'b'" in run(
        "quantize", "m.safetensors", "o.safetensors", fails=True
    )
    assert "50 x 24" in run("quantize", "m.safetensors", "o.safetensors", "--tensor", "b")
    lines = run("search", "o.safetensors", "m.safetensors", "--tensor", "a", "--json")
    assert len(lines.splitlines()) == 2


def test_a_name_that_no_tensor_has_is_not_ignored(run, tmp_path):
    (tmp_path / "m.safetensors").write_bytes(tensors(a=X))
    np.save("x.npy", X)
    with pytest.warns(UserWarning, match="--tensor does nothing"):
        matrices.require_tensor("a", "--tensor", [tmp_path / "x.npy"])
    run("quantize", "x.npy", "o.safetensors")
    for arguments in (
        "search o.safetensors x.npy --tensor",
        "search o.safetensors m.safetensors --queries-tensor",
        "quantize m.safetensors o.safetensors --tensor",
    ):
        assert "tensor is 'nosuch', but no" in run(*arguments.split(), "nosuch", fails=True)


BAD = {
    "thrice.npy": (npy(X) * 3, "as when np.save is called again"),
    "twice.safetensors": (tensors(a=X) * 2, "not fully covered"),
    "records.npy": (npy(np.zeros(3, [("id", "i8"), ("x", "f4", 32)])), "fields 'id', 'x'"),
    "words.npy": (npy(np.array(["one", "two"])), "holds text"),
    "cut.npy": (npy(X)[:-9], "header promises more than it holds"),
    "huge.npy": (
        npy(X).replace(b"(50, 24), }" + b" " * 12, b"(50000000000000, 24), }"),
        "promises",
    ),
    "cut.safetensors": (tensors(a=X)[:-9], "truncated"),
    "huge.safetensors": (b"\xff" * 8 + b"{}", "truncated, or no safetensors"),
    "cut.fvecs": (vecs(X)[:-9], "no whole number of rows of 24"),
    "ragged.fvecs": (vecs([X[0, :3]]) + vecs([X[0, :7]]), "different dimensions"),
    "empty.bvecs": (b"", "is empty"),
    "pickle.npy": (pickle.dumps(X), "is a pickle"),
    "pickle.safetensors": (pickle.dumps(X), "is a pickle"),
    "objects.npy": (npy(np.array([{}], object)), "a pickle of Python objects"),
    "torch.npy": (b"PK\x03\x04" + bytes(40), "zip from torch.save"),
    "cube.npy": (npy(X[None]), "shape (1, 50, 24)"),
    "ids.npy": (npy(X.astype(np.int64)), "holds int64"),
    "ids.safetensors": (tensors(a=X.astype(np.int64)), "as I64"),
    "a.csv": (b"1,2", "no .npy, .safetensors"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_one_line_and_nothing_is_written(run, tmp_path, name):
    (tmp_path / name).write_bytes(BAD[name][0])
    error = run("quantize", name, "out.safetensors", fails=True)
    assert name in error
    assert BAD[name][1] in error
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_input_is_never_overwritten(run, tmp_path):
    (tmp_path / "a.safetensors").write_bytes(tensors(a=X))
    (tmp_path / "link.safetensors").symlink_to("a.safetensors")
    assert "OUT is the input" in run("quantize", "a.safetensors", "link.safetensors", fails=True)
    assert (tmp_path / "a.safetensors").read_bytes() == tensors(a=X)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("quantize pipe.npy o.safetensors", "pipe.npy is a pipe"),
        ("search pipe.npy x.npy", "pipe.npy is a pipe"),
        ("quantize . o.safetensors", ". is a folder"),
        ("quantize loop o.safetensors", "loop: Too many levels of symbolic links"),
        ("quantize x.npy loop", "loop is a loop of symbolic links"),
        ("embed a.txt loop", "loop is a loop of symbolic links"),
        ("index a.txt loop", "loop is a loop of symbolic links"),
        ("embed a.txt pipe.npy", "pipe.npy is a pipe"),
        ("index a.txt pipe.npy", "pipe.npy is a pipe"),
        ("quantize x.npy astray.safetensors", "make the folder"),
    ],
)
def test_what_is_no_file_gets_its_cause(run, tmp_path, arguments, cause):
    np.save("x.npy", X)
    (tmp_path / "a.txt").write_text("rain")
    os.mkfifo("pipe.npy")
    os.symlink("loop", "loop")
    os.symlink("absent/o.safetensors", "astray.safetensors")
    assert cause in run(*arguments.split(), fails=True)
    assert len(os.listdir()) == 5


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ("index . i --model ./absent", "1 of the 2 files, such as b.pdf, will not be indexed"),
        ("generate ./absent Hello --top-k 5", "--top-k, --top-p and --seed do nothing without"),
    ],
)
def test_what_a_command_passes_over_gets_a_line(tmp_path, monkeypatch, capsys, arguments, warning):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["xpu", *arguments.split()])
    for name in ("a.txt", "b.pdf"):
        (tmp_path / name).write_text("rain")
    with pytest.raises(SystemExit):
        cli.main()
    assert capsys.readouterr().err.startswith(f"xpu: warning: {warning}")


@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [
        ("os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)", 128 + signal.SIGTERM, ""),
        ("os.fsync = lambda _: signal.raise_signal(signal.SIGHUP)", 128 + signal.SIGHUP, ""),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))", 2, "old.safetensors: not written"),
    ],
    ids=["SIGTERM", "SIGHUP", "ulimit"],
)
def test_a_write_that_is_cut_short_leaves_no_draft(tmp_path, mishap, status, message):
    np.save(source := tmp_path / "x.npy", X)
    (target := tmp_path / "old.safetensors").write_text("kept")
    code = "import os, resource, signal, xpu.cli; signal.signal(signal.SIGHUP, signal.SIG_DFL)"
    code += f"; {mishap}; xpu.cli.main()"
    done = programs.run("-Bc", code, "quantize", source, target, "--device=numpy")
    assert (done.returncode, len(done.stderr.splitlines())) == (status, bool(message))
    assert message in done.stderr
    assert (target.read_text(), {*tmp_path.iterdir()}) == ("kept", {source, target})


def test_files_that_do_not_belong_together(run):
    for name, array in (("x.npy", X), ("codes.npy", BYTES), ("short.npy", BYTES[:, :5])):
        np.save(name, array)
    assert "5 dimensions and codes.npy has 24" in run(
        "search", "codes.npy", "short.npy", fails=True
    )
    assert "xpu quantize x.npy" in run("search", "x.npy", "x.npy", fails=True)
    assert "x.npy does not hold 8-bit" in run("search", "codes.npy", "x.npy", fails=True)
    assert "none.npy: No such file" in run("search", "none.npy", "x.npy", fails=True)
    assert "make the folder no" in run("quantize", "x.npy", "no/o.safetensors", fails=True)


@pytest.mark.filterwarnings("ignore")  # NumPy's, about headers that only look old
@pytest.mark.parametrize("name", ["a.npy", "a.fvecs", "a.bvecs", "saved.safetensors"])
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, name):
    path, rng = tmp_path / name, random.Random(0)
    xpu.save(path, xpu.reference.quantize_dynamic(X, block_size=8))
    whole, refusals = GOOD.get(name) or path.read_bytes(), []
    for _ in range(250):
        data = bytearray(whole[: rng.choice([len(whole)] * 3 + [rng.randrange(len(whole))])])
        for _ in range(rng.randrange(3) * bool(data)):
            data[rng.randrange(min(len(data), 260))] = rng.choice(b'0129-,"()[]\x00\xff')
        path.unlink()
        path.write_bytes(data)
        try:
            with matrices.open_matrix(path, None, "--tensor") as file:
                assert all(len(block.rows.shape) == 2 for block in file.blocks(20))
        except ValueError as error:
            refusals.append(str(error))
    assert refusals
    assert all(name in message and "\n" not in message for message in refusals)
