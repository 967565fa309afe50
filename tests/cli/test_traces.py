"""Recording a pool's allocations, and reading traces back as people and spreadsheets save them."""

import csv
import gzip
import re
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB

import cudamem as cm
from cudamem.cli.trace_reader import read_trace

# As the first release wrote it. Never change this: such files must always load.
VERSION_1 = """\
op,id,nbytes,owner,seconds,reserved,version
alloc,0,4194304,weights,0.000142,4194304,1
alloc,1,1000,kv cache,0.000250,6291456,1
free,0,4194304,weights,0.001003,6291456,1
alloc,2,7,cudamem,1.500000,6291456,1
"""
PLAIN = "op,id,nbytes\nalloc,0,1234567\nalloc,1,8\nfree,0,1234567\n"
EVENTS = [("alloc", "0", 1234567), ("alloc", "1", 8), ("free", "0", 1234567)]


def events(path):
    return [row[:3] for row in read_trace(path)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.csv"


class TestRecording:
    @pytest.mark.parametrize("name", ["trace.csv", "trace.csv.gz"])
    def test_every_allocation_and_free_is_a_row(self, pool, tmp_path, name):
        with pool.record(tmp_path / name):
            first, second = pool.allocate(3 * MIB, owner="weights"), pool.allocate(5, cm.Stream())
            second.zero()
            del first, second
        rows = list(read_trace(tmp_path / name))
        sizes = [("alloc", 3 * MIB), ("alloc", 5), ("free", 3 * MIB), ("free", 5)]
        assert [(row.op, row.nbytes) for row in rows] == sizes
        assert rows[0].owner == "weights" != rows[1].owner
        assert [row.seconds for row in rows] == sorted(row.seconds for row in rows)
        assert rows[-1].reserved == pool.stats().reserved_current
        assert ((tmp_path / name).read_bytes()[:2] == b"\x1f\x8b") == name.endswith(".gz")

    def test_the_file_is_ordinary_csv(self, pool, path):
        with pool.record(str(path)):
            pool.allocate(9).close()
        rows = list(csv.reader(path.read_text().splitlines()))
        assert [row[:3:2] for row in rows] == [["op", "nbytes"], ["alloc", "9"], ["free", "9"]]

    def test_only_what_began_inside_the_block_is_in_it(self, pool, path):
        earlier = pool.allocate(1)
        with pool.record(path):
            del earlier
            later = pool.allocate(2)
            cm.DeviceBuffer(3).close()
        del later
        pool.allocate(4).close()
        assert events(path) == [("alloc", "0", 2)]

    @pytest.mark.parametrize("ending", ["exception", "close"])
    def test_what_came_before_a_bad_end_is_saved(self, pool, path, ending):
        pool.max_size = 2 * MIB
        with pytest.raises((MemoryError, ValueError)), pool.record(path):
            pool.allocate(1).close()
            if ending == "close":
                pool.close()
            pool.allocate(4 * MIB)
        assert events(path) == [("alloc", "0", 1), ("free", "0", 1)]

    def test_threads_lose_no_rows(self, path):
        def work(size):
            for _ in range(2000):
                pool.allocate(size)

        with cm.MemPool() as pool, pool.record(path), ThreadPoolExecutor(4) as threads:
            list(threads.map(work, [1, 1000, MIB, 3 * MIB]))
        assert len(events(path)) == 16_000

    def test_a_second_recording_is_refused_and_harms_neither_file(self, pool, path):
        other = path.with_name("other.csv")
        other.write_text(PLAIN)
        with pool.record(path):
            with pytest.raises(RuntimeError, match="already recording"):
                pool.record(other).__enter__()
            pool.allocate(1).close()
        assert (len(events(path)), other.read_text()) == (2, PLAIN)

    @pytest.mark.parametrize("name", ["missing/trace.csv", "folder"])
    def test_a_path_that_cannot_be_written_is_named_before_the_block(self, pool, path, name):
        path.with_name("folder").mkdir()
        with pytest.raises(OSError, match=name), pool.record(path.parent / name):
            pytest.fail("the block ran")
        with pool.record(path):
            pass
        assert events(path) == []

    def test_the_pinned_pool_records_too(self, path):
        with cm.pinned_pool().record(path):
            cm.PinnedHostBuffer(100).close()
        assert events(path) == [("alloc", "0", 100), ("free", "0", 100)]


VARIANTS = {
    "plain": PLAIN,
    "windows": PLAIN.replace("\n", "\r\n"),
    "old-mac": PLAIN.replace("\n", "\r"),
    "no-last-newline": PLAIN.rstrip(),
    "bom": "\ufeff" + PLAIN,
    "utf-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "utf-16-big-endian": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "gzip-utf-16": gzip.compress(PLAIN.encode("utf-16")),
    "gzip-named-csv": gzip.compress(("\ufeff" + PLAIN).encode()),
    "semicolons": PLAIN.replace(",", ";"),
    "sep-line": "sep=;\n" + PLAIN.replace(",", ";"),
    "spaces": PLAIN.replace(",", " , "),
    "quoted": re.sub(r"\w+", r'"\g<0>"', PLAIN),
    "quoted-with-spaces": re.sub(r"\w+", r'"\g<0>"', PLAIN).replace(",", ", "),
    "capitals": PLAIN.title(),
    "empty-rows": ",,\n\n" + PLAIN.replace("\n", "\n,,\n\n"),
    "empty-columns": PLAIN.replace("\n", ",,\n"),
    "comments": "# run 7\n" + PLAIN + "# end\n",
    "title": "Memory trace of run 7,,\n,,\n" + PLAIN,
    "code-page-title": ("Mémoire,,\n" + PLAIN).encode("cp1252"),
    "index-column": ",op,id,nbytes\n0,alloc,0,1234567\n1,alloc,1,8\n2,free,0,1234567\n",
    "reordered": "nbytes,note,id,op\n1234567,é,0,alloc\n8,,1,alloc\n,,0,free\n".encode("cp1252"),
    "thousands": PLAIN.replace("1234567", '"1,234,567"'),
    "european": PLAIN.replace(",", ";").replace("1234567", "1.234.567,00"),
    "decimals": PLAIN.replace("1234567", "1234567.0"),
    "free-without-size": PLAIN.replace("free,0,1234567", "free,0"),
}


class TestReading:
    def test_version_1_always_loads(self, path):
        path.write_text(VERSION_1)
        rows = [(r.op, r.id, r.nbytes, r.owner, r.seconds, r.reserved) for r in read_trace(path)]
        assert rows == [
            ("alloc", "0", 4 * MIB, "weights", 0.000142, 4 * MIB),
            ("alloc", "1", 1000, "kv cache", 0.00025, 6 * MIB),
            ("free", "0", 4 * MIB, "weights", 0.001003, 6 * MIB),
            ("alloc", "2", 7, "cudamem", 1.5, 6 * MIB),
        ]

    @pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
    def test_however_it_was_saved(self, path, content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        assert events(path) == EVENTS

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    @pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
    def test_names_and_line_numbers_hold_through_a_long_file(self, path, encoding, ending):
        owners = ["weights"] * 2000 + [f"权重\u2028é{n}" for n in range(8000)]
        rows = "".join(f"alloc,{n},8,{owner}\n" for n, owner in enumerate(owners))
        path.write_text(f"op,id,nbytes,owner\n{rows}grow,0,8\n", encoding, newline=ending)
        found = []
        with pytest.raises(ValueError, match="line 10002: .*grow"):
            found.extend(row.owner for row in read_trace(path))
        assert found == owners

    @pytest.mark.parametrize(
        ("encoding", "names"), [("cp1252", "é è"), ("cp1251", "вес кэш"), ("cp932", "重み 勾配")]
    )
    def test_owners_in_a_legacy_code_page_stay_apart(self, path, encoding, names):
        text = "op,id,owner,nbytes\nalloc,0,{},8\nalloc,1,{},9\n".format(*names.split())
        path.write_text(text, encoding)
        first, second = read_trace(path)
        assert (first.nbytes, second.nbytes) == (8, 9)
        assert first.owner != second.owner

    def test_a_line_without_end_is_refused_before_it_fills_memory(self, path):
        path.write_bytes(gzip.compress(PLAIN.encode() + b"x" * 32 * MIB))
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match="line 5: .*too long"):
                events(path)
            assert tracemalloc.get_traced_memory()[1] < 8 * MIB
        finally:
            tracemalloc.stop()

    def test_a_long_run_of_digits_is_searched_once(self, path):
        path.write_text(f"op,id,nbytes,seconds\nalloc,0,8,{'1' * 130_000}s\n")
        with pytest.raises(ValueError, match="line 2: seconds must be a number"):
            events(path)

    def test_only_reading_needs_the_plot_extra(self, pool, path, monkeypatch):
        monkeypatch.setitem(sys.modules, "webencodings", None)
        path.write_text(PLAIN)
        with pool.record(path):
            pool.allocate(1).close()
        with pytest.raises(ModuleNotFoundError, match="'plot' extra"):
            events(path)

    def test_decimal_commas_in_the_times(self, path):
        path.write_text(VERSION_1.replace(",", ";").replace(".", ","))
        assert [row.seconds for row in read_trace(path)] == [0.000142, 0.00025, 0.001003, 1.5]

    def test_three_zero_decimals_are_not_taken_for_thousands(self, path):
        path.write_text("op,id,nbytes\nalloc,0,512.000\nalloc,1,4096.000\n")
        try:
            assert [nbytes for _, _, nbytes in events(path)] == [512, 4096]
        except ValueError as error:  # calling it ambiguous is as good
            assert "512.000" in str(error)

    @pytest.mark.parametrize(
        ("text", "cause"),
        [
            ("op;id;nbytes\nalloc;0;512,000", "512,000.* thousands"),
            ('op,id,nbytes\nalloc,0,"512,000"', "512,000.* thousands"),
            ("op;id;nbytes;seconds\nalloc;0;512,000;0,25", "512,000.* thousands"),
            ("op;id;nbytes;reserved\nalloc;0;8;512,000", "reserved '512,000'"),
            ("op;id;nbytes;seconds\nalloc;0;1,500;\nalloc;1;8;0,25", "1,500.* thousands"),
            ("op,id,nbytes,seconds\nalloc,0,1.500,0.25", "1.500.* thousands"),
            ("op;id;nbytes\nalloc;0;0,512", "whole number"),
            ("op;id;nbytes\nalloc;0;1.234.0", "whole number"),
            ("op;id;nbytes;seconds\nalloc;0;8;1,234", "seconds '1,234'"),
            ("op;id;nbytes;seconds\nalloc;0;1.234.567;1.234", "seconds '1.234'"),
            ("op,id,nbytes,seconds\nalloc,0,8,1_5", "seconds must be"),
            ("op,id,nbytes,,\nalloc,0,1,234,", "1 or 1,234"),
            ("op,id,nbytes,owner\nalloc,0,1,234,", "1 or 1,234"),
            ("op,id,nbytes\nalloc,0," + "9" * 400, "too large"),
        ],
        ids=range(14),
    )
    def test_a_number_that_could_be_misread_is_refused(self, path, text, cause):
        path.write_text(text)
        with pytest.raises(ValueError, match=rf"trace\.csv, line 2: .*{cause}"):
            events(path)

    @pytest.mark.parametrize(
        ("rows", "nbytes", "seconds"),
        [
            ("alloc;0;512,000;0.5", 512_000, 0.5),
            ("alloc;0;512.000;0,5", 512_000, 0.5),
            ("alloc;0;512.000;1,234\nalloc;1;1.234.567;2", 512_000, 1.234),
            ("alloc;0;512,000;1,234.5\nalloc;1;4,096;2", 512_000, 1234.5),
            ("alloc;0;4096,000;1,42E-04", 4096, 0.000142),
            ("alloc;0;512\u2019000;1.234", 512_000, 1.234),
        ],
    )
    def test_the_files_other_numbers_settle_a_separator(self, path, rows, nbytes, seconds):
        path.write_text(f"op;id;nbytes;seconds\n{rows}\n", "utf-8")
        first, *_ = read_trace(path)
        assert (first.nbytes, first.seconds) == (nbytes, seconds)

    @pytest.mark.parametrize(
        ("text", "cause"),
        [
            ("op,id,nbytes,nbytes\nalloc,0,8,512\n", "two columns"),
            ('op,id,nbytes,owner\nalloc,0,8,"a\nalloc,1,9,b\n', "quotation mark"),
        ],
    )
    def test_no_column_or_row_hides_another(self, path, text, cause):
        path.write_text(text)
        with pytest.raises(ValueError, match=cause):
            events(path)

    def test_a_recording_cut_anywhere_gives_its_whole_rows(self, path):
        path.write_text(VERSION_1)
        rows = list(read_trace(path))
        for end in range(VERSION_1.index("\n"), len(VERSION_1)):
            path.write_text(VERSION_1[:end])
            assert list(read_trace(path)) == rows[: VERSION_1[: end + 1].count("\n") - 1]

    def test_a_gzipped_recording_cut_anywhere_gives_its_whole_rows(self, path):
        path.write_text(VERSION_1)
        rows = list(read_trace(path))
        members = [gzip.compress(line.encode(), 0) for line in VERSION_1.splitlines(keepends=True)]
        for count, member in enumerate(members[1:]):
            for end in range(len(member)):
                path.write_bytes(b"".join(members[: count + 1]) + member[:end])
                assert list(read_trace(path)) in (rows[:count], rows[: count + 1])

    def test_an_id_can_be_used_again_once_freed(self, path):
        path.write_text("op,id,nbytes\nalloc,0x7f00,1\nfree,0x7f00,0\nalloc,0x7f00,2\n")
        assert [nbytes for _, _, nbytes in events(path)] == [1, 1, 2]

    @pytest.mark.parametrize(
        ("row", "cause"),
        [
            ("grow,2,8", "grow"),
            ("alloc,,8", "id"),
            ("alloc,2", "nbytes"),
            ("alloc,2,-8", "-8"),
            ("alloc,2,8.5", "8.5"),
            ("alloc,2,8 MiB", "8 MiB"),
            ("alloc,2,1.23E+11", "rounded"),
            ("alloc,2,1,234", "4 cells"),
            ("alloc,1,8", "allocated again"),
            ("free,0,1234567", "not allocated"),
            ("free,1,9", "9 bytes"),
        ],
    )
    def test_a_bad_row_is_named_by_file_line_and_cause(self, path, row, cause):
        path.write_text(f"# a comment\n{PLAIN}\n{row}\nalloc,9,9\n")
        with pytest.raises(ValueError, match=rf"trace\.csv, line 7: .*{re.escape(cause)}"):
            events(path)

    @pytest.mark.parametrize(
        "content", [b"", b"alloc,0,8\n", b"op,id,size\nalloc,0,8\n", bytes(range(256)) * 4]
    )
    def test_a_file_that_is_no_trace(self, path, content):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"trace\.csv"):
            events(path)

    def test_a_later_version_asks_for_a_newer_cudamem(self, path):
        path.write_text(VERSION_1.replace(",1\n", ",99\n"))
        with pytest.raises(ValueError, match="line 2: .*newer"):
            events(path)

    def test_a_gzip_file_cut_short(self, path):
        path.write_bytes(gzip.compress(PLAIN.encode())[:-10])
        with pytest.raises(ValueError, match=r"trace\.csv.*damaged"):
            events(path)
