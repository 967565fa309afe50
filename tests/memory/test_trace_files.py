"""Which files a recording may replace, and what is left of one that is killed."""

import gzip
import os
import signal
import subprocess

import pytest
from support import run_python

import cudamem as cm
from cudamem.cli.trace_reader import read_trace

EARLIER = b"op,id,nbytes\n" + b"".join(b"alloc,%d,8\n" % n for n in range(100))
RECORDED = b"op,id,nbytes,owner,seconds,reserved,version\nalloc,0,8,\xc3\xa9,0.000142,2097152,1\n"
REPLACEABLE = {
    "empty": b"",
    "plain": EARLIER,
    "gzip": gzip.compress(EARLIER),
    "spreadsheet": b"\xef\xbb\xbf" + RECORDED.replace(b",", b";").replace(b"\n", b";\r\n"),
    "killed": RECORDED + b"all",
    "killed-gzip": gzip.compress(RECORDED) + gzip.compress(b"free,0,8", 0)[:18],
}
OTHER_FILES = {
    "table": b"name,age\nAda,36\n",
    "script": b'"""Reads files like:\nop,id,nbytes\n',
    "notes": b"op,id,nbytes\nare the columns that I need\n",
    "unfinished-notes": b"op,id,nbytes\nare the columns that I need",
    "annotated": b"op,id,nbytes,my notes\nalloc,0,8,a leak?\n",
    "note-beside-a-row": b"op,id,nbytes\nalloc,0,8,a leak?\n",
    "note-in-a-cell": b"op,id,nbytes\nalloc,0,8 or so\n",
    "comment": EARLIER + b"# a leak?\n",
    "later-version": RECORDED.replace(b",1\n", b",2\n"),
    "gzip": gzip.compress(b"name,age\n"),
    "cut-gzip": b"\x1f\x8b",
    "zeros": bytes(5000),
}
NAMES = ["trace.csv", "trace.csv.gz"]
KILLED = """
import os, sys, cudamem as cm
pool = cm.MemPool()
with pool.record(sys.argv[1]):
    for size in range(1, int(sys.argv[2]) + 1):
        pool.allocate(size).close()
    os.kill(os.getpid(), int(sys.argv[3]))
"""


def sizes(path):
    return [row.nbytes for row in read_trace(path) if row.op == "alloc"]


def record_one(pool, path):
    with pool.record(path):
        pool.allocate(5).close()


class TestReplacing:
    @pytest.mark.parametrize("content", OTHER_FILES.values(), ids=OTHER_FILES)
    def test_any_other_file_is_left_alone(self, pool, tmp_path, content):
        (tmp_path / "mine.csv").write_bytes(content)
        (tmp_path / "link.csv.gz").symlink_to("mine.csv")
        for name in ("mine.csv", "link.csv.gz"):
            with pytest.raises(FileExistsError, match=f"only another trace.*{name}"):
                record_one(pool, tmp_path / name)
        assert (tmp_path / "mine.csv").read_bytes() == content

    @pytest.mark.parametrize("name", NAMES)
    @pytest.mark.parametrize("content", REPLACEABLE.values(), ids=REPLACEABLE)
    def test_a_trace_or_an_empty_file_is_replaced(self, pool, tmp_path, name, content):
        (tmp_path / name).write_bytes(content)
        record_one(pool, tmp_path / name)
        assert sizes(tmp_path / name) == [5]
        assert os.listdir(tmp_path) == [name]

    @pytest.mark.parametrize("name", NAMES)
    def test_a_block_that_fails_before_allocating_leaves_it(self, pool, tmp_path, name):
        (tmp_path / name).write_bytes(EARLIER)
        with pytest.raises(KeyError), pool.record(tmp_path / name):
            raise KeyError
        assert (tmp_path / name).read_bytes() == EARLIER

    def test_two_recordings_cannot_share_a_file(self, pool, tmp_path):
        with cm.MemPool() as other, pool.record(tmp_path / "trace.csv"):
            pool.allocate(7).close()
            with pytest.raises(OSError, match="another recording"):
                record_one(other, tmp_path / "trace.csv")
        assert sizes(tmp_path / "trace.csv") == [7]

    @pytest.mark.parametrize("name", NAMES)
    def test_a_pipe_or_a_device_is_written_to(self, pool, tmp_path, name):
        record_one(pool, os.devnull)
        os.mkfifo(tmp_path / name)
        with subprocess.Popen(["cat", tmp_path / name], stdout=subprocess.PIPE) as reader:
            record_one(pool, tmp_path / name)
            (tmp_path / "copy").write_bytes(reader.stdout.read())
        assert sizes(tmp_path / "copy") == [5]


class TestNames:
    @pytest.mark.parametrize(
        "ending", ["csv.zst", "csv.bz2", "json", "npy", "PARQUET", "tsv", "7z", "tar.gz", "gz.gz"]
    )
    def test_one_that_promises_another_format_is_refused(self, pool, tmp_path, ending):
        with pytest.raises(ValueError, match=rf"run\.{ending}: .*\.csv or \.csv\.gz"):
            record_one(pool, tmp_path / f"run.{ending}")
        assert os.listdir(tmp_path) == []

    @pytest.mark.parametrize("name", ["run", "run.txt", "lr0.001", "run.gz", "RUN.CSV.GZ"])
    def test_the_others_are_honoured(self, pool, tmp_path, name):
        record_one(pool, tmp_path / name)
        with (gzip.open if name.lower().endswith(".gz") else open)(tmp_path / name, "rb") as file:
            assert file.read().count(b"\n") == 3

    def test_a_finished_gzip_file_is_compressed_where_it_was(self, tmp_path, monkeypatch):
        path = tmp_path / "trace.csv.gz"
        path.touch(0o640)
        monkeypatch.chdir(tmp_path)
        os.symlink(path.name, "link.csv.gz")
        with cm.MemPool() as pool, pool.record("link.csv.gz"):
            monkeypatch.chdir(tmp_path.parent)
            for _ in range(5000):
                pool.allocate(5)
        assert sizes(path) == [5] * 5000
        assert path.stat().st_size < len(gzip.decompress(path.read_bytes())) / 3
        assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", NAMES)
class TestKilled:
    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
    def test_a_short_run_loses_nothing(self, tmp_path, name, number):
        assert run_python("-c", KILLED, tmp_path / name, 50, int(number)).returncode == -number
        assert sizes(tmp_path / name) == list(range(1, 51))

    def test_a_long_burst_loses_its_end_at_most(self, pool, tmp_path, name):
        path = tmp_path / name
        assert run_python("-c", KILLED, path, 20_000, 9).returncode == -9
        left = sizes(path)
        assert len(left) > 19_000
        assert left == list(range(1, len(left) + 1))
        with (gzip.open if name.endswith(".gz") else open)(path, "rb") as file:
            assert file.read().endswith(b",1\n")
        record_one(pool, path)
        assert sizes(path) == [5]
