"""An audited script's writes after its first launch leave the user's files unchanged."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import layouts

PYTHON = os.environ.get("AUDIT_PYTHON", sys.executable)
pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="the DSL has no wheel for macOS")

KERNEL = """
import cutlass, cutlass.cute as cute

@cute.kernel
def fill(x: cute.Tensor):
    x[cute.arch.thread_idx()[0]] = 1.0

@cute.jit
def launch(x: cute.Tensor):
    fill(x).launch(grid=(1, 1, 1), block=(32, 1, 1))

def launch_kernel():
    x = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (32,))
    cute.compile(launch, x)(x)
"""
FILE_NAMES = ["a.txt", "b.txt", "c.txt", "d.txt", "e.txt", "f.txt", "tree/g.txt", "tree/sub/h.txt"]


def make_project(directory):
    for name in FILE_NAMES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"original {name}\n")
    (directory / "link").symlink_to("f.txt")
    (directory / "tree_link").symlink_to("tree")
    return directory


def take_snapshot(directory):
    return {
        path: (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in directory.rglob("*")
        if "__pycache__" not in path.parts
    }


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, which lies inside the temporary directory."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(make_project(tmp_path / "project"))
    return tmp_path / "project"


def audit_unchanged(project, source):
    """Return the audit of `source`, which must leave `project` as it was."""
    (project / "script.py").write_text(KERNEL + source)
    snapshot = take_snapshot(project)
    audit = layouts.audit("script.py", python=PYTHON, timeout=120)
    assert take_snapshot(project) == snapshot
    return audit


def get_copy_directory(audit, project):
    return Path(re.search(r"diverted to (\S+),", "\n".join(audit.notes))[1] + str(project))


OPERATIONS = """
import csv, glob, gzip, importlib, io, json, os, pickle, shutil, sqlite3, sys, tarfile, tempfile
from pathlib import Path
import numpy as np

def write_file(name, mode, data):
    with open(name, mode) as stream:
        stream.write(data)
        return stream.name

def write_through_descriptor():
    directory = os.open("tree", os.O_RDONLY)
    descriptor = os.open("g.txt", os.O_WRONLY, dir_fd=directory)
    os.write(descriptor, b"XY")
    os.close(descriptor)

def write_memory_map(name, mode):
    array = np.memmap(name, np.uint8, mode, shape=(4,))
    array[:] = 65
    array.flush()

def replace_atomically(directory):
    descriptor, name = tempfile.mkstemp(dir=directory)
    os.write(descriptor, b"replaced")
    os.close(descriptor)
    os.replace(name, "e.txt")

def write_database():
    with sqlite3.connect("rows.db") as connection:
        connection.execute("create table t as select 7")
    return sqlite3.connect("file:rows.db?mode=ro", uri=True).execute("select * from t").fetchall()

def read_tree():
    for directory, subdirectories, names in sorted(os.walk(".")):
        for path in sorted(Path(directory, name) for name in [*subdirectories, *names]):
            if "__pycache__" not in path.parts and path.name != "script.py":
                is_text = path.is_file() and path.suffix in (".txt", "")
                yield str(path), path.is_symlink(), path.is_dir(), is_text and path.read_bytes()

launch_kernel()
results = []
for statement in '''
write_file("a.txt", "a", "appended")
write_file("b.txt", "r+", "##")
write_file(b"c.txt", "wb", b"new")
write_file("d.txt", "x", "")
write_file("missing/d.txt", "w", "")
write_file("missing.txt", "r+", "")
write_file("tree", "w", "")
write_file("link", "a", "through a link")
write_file("tree_link/sub/../new.txt", "w", "through a directory link")
write_file(os.devnull, "w", "")
io.FileIO("d.txt", "w").write(b"raw")
isinstance(open("d.txt", "rb").raw, io.FileIO)
write_through_descriptor()
os.truncate("f.txt", 12)
os.chmod("tree/sub/h.txt", 0o600), os.stat("tree/sub/h.txt").st_mode
np.save("array", np.arange(3)), np.load("array.npy").tolist()
np.savez("arrays", x=np.arange(3)), np.load("arrays.npz")["x"].tolist()
np.savetxt("table.txt", np.eye(2)), np.loadtxt("table.txt").tolist()
np.arange(3).tofile("c.txt"), np.fromfile("c.txt", int).tolist()
write_memory_map("tree/sub/h.txt", "r+"), write_memory_map("map", "w+")
pickle.dump([1], open("pickled", "wb")), json.dump([2], open("dumped", "w"))
csv.writer(open("rows.txt", "w")).writerow([1, 2])
tarfile.open("archive.tar", "w").close(), gzip.open("b.gz", "wb").close()
replace_atomically("."), replace_atomically(None)
write_database()
Path("module.py").write_text("VALUE = 5"), importlib.invalidate_caches(), __import__("module").VALUE
os.mkdir("tree")
os.rmdir("tree")
os.unlink("tree")
os.rmdir("a.txt")
os.makedirs("new/deep"), Path("new/deep/x.txt").touch()
os.chdir("new/deep"), write_file("y.txt", "w", "y"), Path.cwd().parts[-3:], os.chdir("../..")
shutil.copytree("tree", "copy"), shutil.copy2("a.txt", "b.txt")
os.symlink("a.txt", "new_link"), write_file("new_link", "a", "!"), os.readlink("new_link")
os.link("e.txt", "hard.txt"), write_file("hard.txt", "a", "!")
os.rename("a.txt", "renamed.txt"), os.path.exists("a.txt")
os.replace("b.txt", "c.txt")
os.rename("copy", "new")
os.rename("missing", "d.txt")
os.rename("tree/sub", "moved")
os.remove("link"), os.remove("link")
shutil.rmtree("tree"), os.path.exists("tree/g.txt")
os.mkdir("tree"), os.listdir("tree"), write_file("tree/g.txt", "a", "again")
sorted(glob.glob("**/*.txt", recursive=True)), sorted(map(str, Path().rglob("*.txt")))
'''.strip().splitlines():
    try:
        outcome = eval(statement)
    except OSError as error:
        outcome = error.errno
    results.append(f"{statement}: {outcome} {[*read_tree()]}")
Path(os.environ["RESULT_FILE"]).write_text("\\n".join(results))
"""


def test_a_script_sees_what_it_would_see_on_the_real_file_system(project, tmp_path, monkeypatch):
    reference = make_project(tmp_path / "reference" / "project")
    (reference / "script.py").write_text(f"def launch_kernel(): pass\n{OPERATIONS}")
    monkeypatch.setenv("RESULT_FILE", str(tmp_path / "expected"))
    subprocess.run([PYTHON, "script.py"], cwd=reference, check=True)
    monkeypatch.setenv("RESULT_FILE", str(tmp_path / "actual"))
    audit = audit_unchanged(project, OPERATIONS)
    assert audit.failure is None
    actual, expected = ((tmp_path / name).read_text() for name in ("actual", "expected"))
    assert actual.splitlines() == expected.splitlines()
    copies = get_copy_directory(audit, project)
    assert (copies / "renamed.txt").read_text() == (reference / "renamed.txt").read_text()
    assert audit.notes[1].endswith("kept: a.txt, b.txt, link, tree/sub")


OPENED_EARLY = """
import logging, os, shutil, sqlite3, numpy as np
truncated, appended = open("a.txt", "w"), open("b.txt", "a")
print("header", file=truncated, flush=True)
logging.basicConfig(filename="c.txt", filemode="w")
mapped = np.memmap("d.txt", np.uint8, "r+")
with open("e.txt", "w") as stream:
    stream.write("header ")
os.remove("tree/g.txt")
connection = sqlite3.connect("rows.db")
launch_kernel()
for stream in (truncated, appended, open("e.txt", "a"), open("tree/g.txt", "x")):
    with stream:
        stream.write("result")
logging.error("result")
mapped[:8] = 35
mapped.flush()
with connection:
    connection.execute("delete from t")
raise KeyError("late")
"""


def test_files_opened_before_the_launch_are_kept_when_the_script_fails(project):
    command = "import sqlite3; sqlite3.connect('rows.db').execute('create table t as select 7')"
    subprocess.run([PYTHON, "-c", command], check=True)
    audit = audit_unchanged(project, OPENED_EARLY)
    assert "KeyError" in audit.failure
    expected = {
        "a.txt": "header\nresult",
        "b.txt": "original b.txt\nresult",
        "c.txt": "ERROR:root:result\n",
        "d.txt": "######## d.txt\n",
        "e.txt": "header result",
        "tree/g.txt": "result",
    }
    copies = get_copy_directory(audit, project)
    assert {name: (copies / name).read_text() for name in expected} == expected
    assert all(name in audit.notes[0] for name in expected)
    assert audit.notes[1].endswith("restored: a.txt, c.txt, e.txt, tree/g.txt")


OTHER_PROCESSES = """
import atexit, multiprocessing, os, subprocess, sys, threading, time, worker
pool = multiprocessing.get_context("fork").Pool(1)
launch_kernel()
pool.apply(worker.write_result, ["b.txt"])
pool.terminate()
if not (child := os.fork()):
    worker.write_result("c.txt")
    sys.exit()
os.waitpid(child, 0)
assert open("c.txt").read() == "result"
del sys.modules["__main__"].__file__  # so that the worker does not import the DSL
process = multiprocessing.get_context("spawn").Process(target=worker.write_result, args=["d.txt"])
process.start()
process.join()
atexit.register(worker.write_result, "a.txt")
threading.Timer(0.2, worker.write_result, ["e.txt"]).start()
subprocess.run(["true", "argument"])
"""


def test_exit_handlers_threads_and_worker_processes_are_diverted(project):
    (project / "worker.py").write_text("def write_result(name): open(name, 'w').write('result')")
    audit = audit_unchanged(project, OTHER_PROCESSES)
    assert audit.failure is None
    assert audit.notes[0].endswith(": b.txt, c.txt, d.txt, e.txt, a.txt")
    assert audit.notes[1].endswith("not diverted: true argument")


def test_only_new_temporary_files_and_caches_are_really_written(project, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    names = ["early.txt", "old.txt", "cache/entry.txt", "new.txt"]
    for name in names[:3]:
        (tmp_path / name).write_text("original")
    source = f"""
open("../early.txt", "w").write("input")
launch_kernel()
__import__("tempfile").TemporaryFile().write(b"result")
for name in {names[1:]}:
    open("../" + name, "w").write("result")
"""
    audit = audit_unchanged(project, source)
    contents = [(tmp_path / name).read_text() for name in names]
    assert contents == ["input", "original", "result", "result"]
    assert [note.rpartition(": ")[2] for note in audit.notes] == [str(tmp_path / "old.txt")]


TORCH_WRITES = """
import torch
launch_kernel()
torch.save(torch.arange(3), "a.txt")
assert torch.load("a.txt").tolist() == torch.load("a.txt", mmap=True).tolist() == [0, 1, 2]
torch.save(torch.arange(3), "b.txt", _use_new_zipfile_serialization=False)
torch.from_file("c.txt", shared=True, size=4, dtype=torch.uint8).fill_(0)
"""


def test_the_native_writers_of_torch_are_diverted(project):
    if subprocess.run([PYTHON, "-c", "import torch"], capture_output=True).returncode:
        pytest.skip("needs torch")
    audit = audit_unchanged(project, TORCH_WRITES)
    assert audit.failure is None
    assert [note.rpartition(": ")[2] for note in audit.notes] == ["a.txt, b.txt, c.txt"]
