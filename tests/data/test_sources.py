"""Rows and Tokens find the right bytes in files and arrays, and copy none."""

import array
import os
import pickle
import struct

import ml_dtypes
import numpy as np
import pytest
from support import run_script
from support.files import (
    RECORD,
    assert_same,
    open_descriptors,
    read_column,
    sample,
    write_llmc,
    write_megatron,
    write_npy,
)
from support.loaders import assert_serves

import cudamem as cm
from cudamem.data.sources import Rows, Tokens, restore


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_windows(source, shards, length):
    starts = [(s, at) for s in shards for at in range(0, len(s) - length, length)]
    assert (len(source), source.dtype, source.shape) == (len(starts), np.int64, (length,))
    for shift in (0, 1):
        expected = [s[at + shift : at + shift + length].tolist() for s, at in starts]
        assert read_column(source, shift).tolist() == expected


class TestRowsOfFiles:
    @pytest.mark.parametrize("order", "CF")
    @pytest.mark.parametrize("shape", [(7,), (7, 3), (4, 2, 3), (1, 5), (0, 3), (3, 0)])
    @pytest.mark.parametrize("dtype", ["u1", ">f4", ">c16", "?", "M8[s]", ">U3", RECORD], ids=str)
    def test_npy(self, dtype, shape, order):
        data = np.asarray(sample(shape, dtype), order=order)
        source = Rows(write_npy("ré sumé.npy", data))
        assert (len(source), source.shape) == (shape[0], shape[1:])
        assert_same(read_column(source), data)

    @pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
    def test_each_version(self, version):
        data = sample(5, [("名\\前" if version == (3, 0) else "é", "<i4"), ("b", "u1")])
        assert_same(read_column(Rows(write_npy("a", data, version))), data)

    def test_a_header_larger_than_numpy_reads_by_default(self):
        data = sample(2, [(f"column_{n}", "u1") for n in range(4000)])
        assert_same(read_column(Rows(write_npy("a", data, (2, 0)))), data)

    @pytest.mark.parametrize("dtype", ["int16", ">f8", "bfloat16", RECORD], ids=str)
    @pytest.mark.parametrize("shape", [None, (), 3, (2, 3), [6]])
    def test_raw(self, dtype, shape):
        data = sample(12, dtype)
        data.tofile("raw")
        row = np.empty(() if shape is None else shape).shape
        assert_same(read_column(Rows("raw", dtype=dtype, shape=shape)), data.reshape(-1, *row))

    def test_shape_regroups_rows_of_the_same_size(self):
        data = sample((4, 6))
        assert_same(read_column(Rows(write_npy("a", data), shape=(2, 3))), data.reshape(4, 2, 3))
        with pytest.raises(ValueError, match=r"/a: .*\(6,\).*cannot become \(3,\)"):
            Rows("a", shape=3)
        fortran = Rows(write_npy("f", np.asfortranarray(data)), shape=(2, 3))
        assert_serves(fortran, data.reshape(4, 2, 3))

    def test_dtype_must_agree_with_a_header(self):
        data = sample(4, ">f4")
        assert_same(read_column(Rows(write_npy("a", data), dtype="float32")), data)
        with pytest.raises(ValueError, match="/a: it holds >f4, not int32"):
            Rows("a", dtype="int32")

    def test_dtype_names_the_bfloat16_that_numpy_saved_as_void(self):
        data = sample((4, 2), ml_dtypes.bfloat16)
        assert_same(read_column(Rows(write_npy("a", data), dtype="bfloat16")), data)

    @pytest.mark.parametrize("dtype", [ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn])
    def test_dtype_names_the_fp8_that_numpy_saved(self, dtype):
        data = np.arange(6).astype(dtype).reshape(3, 2)
        np.save("a.npy", data)
        assert_same(read_column(Rows("a.npy", dtype=dtype)), data)

    @pytest.mark.parametrize("dtype", [None, "int16"])
    def test_a_shard_saved_from_an_empty_list_counts_for_nothing(self, dtype):
        data = sample((3, 2), "int16")
        np.save("0.npy", [])
        np.save("1.npy", data)
        assert_same(read_column(Rows(["0.npy", "1.npy", np.array([])], dtype=dtype)), data)
        assert len(Tokens(["0.npy", np.arange(9, dtype="int16")], 4, dtype=dtype)) == 2

    def test_shards_may_differ_in_byte_order_and_memory_order(self):
        data = sample((9, 3))
        write_npy("a", data[:2].astype(">f4"))
        write_npy("b", np.asfortranarray(data[2:5]))
        write_npy("empty", data[:0])
        assert_same(read_column(Rows(["a", "empty", "b", data[5:]])), data)

    @pytest.mark.parametrize("other", [sample((2, 4)), sample((2, 3), "f8"), sample(6)])
    def test_shards_that_disagree_are_both_named(self, other):
        with pytest.raises(ValueError, match="/second: .*/first"):
            Rows([write_npy("first", sample((2, 3))), write_npy("second", other)])

    def test_a_0d_file_has_no_rows(self):
        with pytest.raises(ValueError, match="/a: .*0-d"):
            Rows(write_npy("a", np.array(3)))

    def test_a_file_larger_than_memory_is_only_described(self, tmp_path):
        with open("huge", "wb") as file:
            file.truncate(2**40)
        before = open_descriptors()
        source = Rows("huge", dtype="uint8", shape=16)
        status = os.stat("huge")
        (shard,) = source._columns[0].shards
        assert (len(source), open_descriptors()) == (2**36, before)
        assert (shard.path, shard.identity[:3]) == (
            str(tmp_path / "huge"),
            (status.st_dev, status.st_ino, status.st_size),
        )


class TestPaths:
    def numbered(self, *paths):
        for number, path in enumerate(paths):
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            write_npy(path, np.array([number]))

    def test_a_glob_is_in_natural_order_and_a_list_in_its_own(self, tmp_path):
        self.numbered("s1.npy", "s2.npy", "s10.npy", "t.npy")
        assert read_column(Rows("s*.npy")).tolist() == [0, 1, 2]
        mixed = [tmp_path / "t.npy", np.array([9]), tmp_path / "s?.npy", "t.npy"]
        assert read_column(Rows(mixed)).tolist() == [3, 9, 0, 1, 3]

    def test_what_exists_is_taken_literally(self):
        self.numbered("a[1].npy", "a1.npy", "run[2]/x.npy", "run2/x.npy")
        assert read_column(Rows("a[1].npy")).tolist() == [0]
        assert read_column(Rows("run[2]/*.npy")).tolist() == [2]

    def test_a_recursive_glob_skips_folders_and_hidden_files(self):
        self.numbered("d/2/a", "d/10/deep/b", "d/.hidden")
        assert read_column(Rows("d/**")).tolist() == [0, 1]

    def test_the_home_folder(self, tmp_path, monkeypatch):
        self.numbered("home/a.npy")
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        assert len(Rows("~/*.npy")) == 1

    def test_a_source_survives_a_change_of_folder(self):
        self.numbered("a.npy", "sub/a.npy")
        source = Rows("a.npy")
        os.chdir("sub")
        assert read_column(source).tolist() == [0]

    @pytest.mark.parametrize("path", ["nothing.npy", "no*.npy", "no/such/*"])
    def test_missing(self, path):
        with pytest.raises(FileNotFoundError) as caught:
            Rows(path)
        assert caught.value.filename == path


class TestEachRowOnce:
    @pytest.fixture(autouse=True)
    def _shards(self, _in_a_folder):
        for number, version in enumerate(["v1", "v2"]):
            os.makedirs(f"data/{version}")
            np.save(f"data/{version}/a.npy", [number])

    @pytest.mark.parametrize("pattern", ["data/**/*.npy", "data/*/a.npy", "data/**", "**/**/a*"])
    @pytest.mark.parametrize(
        "link",
        [
            lambda: os.symlink("v2", "data/latest"),
            lambda: os.symlink("../v2/a.npy", "data/v1/a0.npy"),
            lambda: os.link("data/v1/a.npy", "data/v2/a2.npy"),
            lambda: os.symlink("..", "data/v1/up"),
        ],
        ids=["folder", "file", "hard", "loop"],
    )
    def test_a_link_adds_no_rows_and_moves_none(self, link, pattern):
        link()
        assert read_column(Rows(pattern)).tolist() == [0, 1]

    def test_loops_end(self, tmp_path):
        np.save("outside.npy", [9])
        for link, target in {
            "v1/b": "../v2",
            "v2/b": "../v1",
            "c": ".",
            "d": "..",
            "e": "e",
        }.items():
            os.symlink(target, f"data/{link}")
        script = f"""
            import resource, time
            resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 5,) * 2)
            print(len(cm.data.Rows("{tmp_path}/data/**/*.npy")))
        """
        assert run_script(script) == "2\n"

    def test_a_link_to_elsewhere_is_followed(self):
        os.rename("data/v2", "elsewhere")
        os.symlink("../elsewhere", "data/v2")
        os.symlink("v2", "data/v3")
        assert read_column(Rows("data/**/*.npy")).tolist() == [0, 1]

    def test_links_to_one_blob_may_be_equal_shards(self):
        for name in ("1.npy", "2.npy"):
            os.symlink("data/v1/a.npy", name)
        with pytest.raises(ValueError, match="1.npy and .*2.npy are links to one file"):
            Rows("*.npy")
        assert len(Rows(["1.npy", "2.npy"])) == 2

    def test_a_dangling_link_is_not_skipped(self):
        os.symlink("gone", "data/v1/b.npy")
        with pytest.raises(FileNotFoundError, match="b.npy"):
            Rows("data/**/*.npy")

    def test_a_folder_that_cannot_be_listed_is_not_skipped(self, monkeypatch):
        def scandir(path, real=os.scandir):
            if str(path).rstrip("/").endswith("v2"):
                raise PermissionError(13, "Permission denied", path)
            return real(path)

        with monkeypatch.context() as patch, pytest.raises(PermissionError, match="v2"):
            patch.setattr(os, "scandir", scandir)
            Rows("data/*/*.npy")

    def test_what_is_listed_twice_is_read_twice(self):
        assert read_column(Rows(["data/*/a.npy"] * 2 + ["data/v1/a.npy"])).tolist() == [
            0,
            1,
        ] * 2 + [0]
        write_megatron("m", sample(5, "uint16"))
        assert len(Rows(["m", "m.bin", "m"])) == 15

    def test_a_linked_megatron_pair(self):
        write_megatron("a", sample(5, "uint16"))
        write_megatron("b", sample(5, "uint16"))
        os.remove("b.bin")
        os.link("a.bin", "b.bin")
        assert len(Rows("?.*")) == len(Rows("*.idx")) == 5

    @pytest.mark.parametrize("read", [Rows, cm.load])
    @pytest.mark.parametrize("first", [sample(4), sample(0), np.zeros((2, 2), order="F")])
    @pytest.mark.parametrize(
        ("append", "cause"),
        [(np.save, "several arrays"), (lambda file, a: a.tofile(file), "16 bytes after")],
    )
    def test_more_than_one_array_in_a_file(self, read, first, append, cause):
        with open("a.npy", "wb") as file:
            np.save(file, first)
            append(file, sample(4))
        with pytest.raises(ValueError, match=f"a.npy: .*{cause}"):
            read("a.npy")

    @pytest.mark.parametrize("kind", "US")
    @pytest.mark.parametrize("names", [["data/v1/a.npy"], [["no.bin"]], ["data/*/a*"], ["raw"]])
    def test_an_array_of_paths_is_not_data(self, names, kind):
        sample(4).tofile("raw")
        for read in (Rows, lambda a: Tokens([a], 2), lambda a: cm.data.Loader(a, 1)):
            with pytest.raises(TypeError, match="names of files.*tolist"):
                read(np.array(names, kind))

    def test_other_strings_are(self):
        labels = np.array(["data", "cat", ""])
        assert_same(read_column(Rows(labels)), labels)


class TestRowsOfArrays:
    @pytest.mark.parametrize("cut", [np.s_[:], np.s_[::-2], np.s_[:, 1], np.s_[:, ::2]])
    def test_any_strides_in_place(self, cut):
        data = sample((6, 4), ">i4")
        source = Rows(data[cut])
        data += 1
        assert_same(read_column(source), data[cut])

    def test_shape_never_copies(self):
        data = sample((6, 4))
        for view, shape in [(data[::2], (2, 2)), (data[:, 0], 3)]:
            assert np.shares_memory(Rows(view, shape=shape)._columns[0].shards[0].array, data)

    def test_a_memory_map_names_its_file(self, tmp_path):
        data = sample((6, 4))
        source = Rows(np.load(write_npy("a.npy", data), mmap_mode="r")[2:])
        assert source._columns[0].shards[0].path == str(tmp_path / "a.npy")
        assert_same(read_column(source), data[2:])

    def test_buffers(self):
        data = sample((3, 2), "int32")
        assert_same(read_column(Rows(cm.PinnedHostBuffer.from_host(data))), data)
        assert_same(read_column(Rows(array.array("i", data.flat), shape=2)), data)
        assert_same(read_column(Rows(data.tobytes(), dtype="int32", shape=2)), data)

    def test_a_cpu_tensor(self):
        torch = pytest.importorskip("torch")
        tensor = torch.zeros(4, 2, dtype=torch.bfloat16, requires_grad=True)
        source = Rows(tensor)
        tensor.data += 1.5
        assert_same(read_column(source), np.full((4, 2), 1.5, ml_dtypes.bfloat16))

    @pytest.mark.parametrize(
        ("given", "options", "error", "message"),
        [
            (None, {}, TypeError, "not NoneType"),
            ([1, 2], {}, TypeError, "np.asarray"),
            ([], {}, ValueError, "empty"),
            ("", {}, ValueError, "empty"),
            (np.array([None]), {}, TypeError, "Python objects"),
            (np.ma.masked_equal([1, 2], 1), {}, TypeError, "mask"),
            (np.zeros(4, "u1"), {"dtype": "f4"}, ValueError, "nothing is cast"),
            (b"12345", {"dtype": "f4"}, ValueError, "whole number"),
            (np.zeros(4), {"dtype": object}, TypeError, "Python objects"),
            (np.zeros(4), {"shape": -1}, ValueError, "negative"),
            (np.zeros(4), {"shape": 0}, ValueError, "cannot become"),
            (np.zeros(4), {"shape": 3}, ValueError, "whole number of rows"),
            (np.zeros(4), {"shape": (2**40, 2**40)}, ValueError, "too large"),
            (np.zeros(4), {"shape": 1.5}, TypeError, "integer"),
        ],
    )
    def test_refusals(self, given, options, error, message):
        with pytest.raises(error, match=message):
            Rows(given, **options)

    def test_a_gpu_array_is_refused(self):
        with pytest.raises(TypeError, match="on a GPU already"):
            Rows(cm.DeviceBuffer(4))


class TestTokens:
    @pytest.mark.parametrize("count", [0, 1, 4, 5, 8, 9, 30])
    def test_the_remainder_of_a_shard_is_left_out(self, count):
        tokens = np.arange(count, dtype="uint16")
        tokens.tofile("flat")
        shards = [tokens, np.arange(81, dtype="uint16"), tokens]
        assert_windows(Tokens(["flat", *shards[1:]], 4, dtype="uint16"), shards, 4)

    def test_shards_that_would_lose_over_a_tenth_are_refused(self):
        assert len(Tokens([np.arange(100)] * 10, 89)) == 10
        with pytest.raises(ValueError, match=r"120 of the 1000 .*position 0 has only 100; Packed"):
            Tokens([np.arange(100)] * 10, 87)
        with pytest.raises(ValueError, match=r"leave out 80 of the 145"):
            Tokens([np.arange(40), np.arange(65), np.arange(40)], 64)

    def test_short_shards_that_were_once_pickled_still_load(self):
        assert len(restore(1, Tokens, [np.arange(8)] * 3, None, (4,), 3)) == 3

    def test_formats_and_widths_mix(self, tmp_path):
        shards = [np.arange(60_000, 60_021, dtype=kind) for kind in ("u2", "u4", ">i4", "u2", "i8")]
        paths = [
            write_llmc(tmp_path / "gpt2.bin", shards[0]),
            write_llmc(tmp_path / "llama.bin", shards[1]),
            write_npy("shard.npy", shards[2]),
            write_megatron("text_document", shards[3]),
            np.repeat(shards[4], 2)[::2],
        ]
        assert_windows(Tokens(paths, 5), shards, 5)

    def test_a_loader_gives_the_windows(self, tmp_path):
        write_llmc(tmp_path / "1.bin", np.arange(8, dtype="uint32"))
        write_megatron("2", np.arange(10, 14, dtype="uint16"))
        with cm.data.Loader(Tokens("*", 3), 3) as loader:
            ((inputs, targets),) = loader
        assert inputs.to_host().tolist() == [[0, 1, 2], [3, 4, 5], [10, 11, 12]]
        assert_same(targets.to_host(), inputs.to_host() + 1)

    @pytest.mark.parametrize("multimodal", [False, True])
    @pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "int64"])
    @pytest.mark.parametrize(
        "paths", ["a.1", "a.1.bin", "a.1.idx", "a*", "*.idx", "*.1", ["a.1.bin", "a.1.idx"]]
    )
    def test_megatron_is_read_once_however_it_is_named(self, paths, dtype, multimodal):
        tokens = sample(23, dtype)
        write_megatron("a.1", tokens, multimodal=multimodal)
        assert_windows(Tokens(paths, 4), [tokens], 4)

    @pytest.mark.parametrize("fairseq", [False, True])
    @pytest.mark.parametrize("sequences", [1, 2, 23])
    @pytest.mark.parametrize("dtype", ["uint16", "int32", "uint32", "uint64"])
    def test_the_types_and_header_of_fairseq(self, dtype, sequences, fairseq):
        tokens = sample(23, dtype)
        tokens[0] = min(np.iinfo(dtype).max, 2**40)
        assert_windows(
            Tokens(write_megatron("a", tokens, sequences, fairseq=fairseq), 4), [tokens], 4
        )

    def legacy(self, tokens, documents):
        header = [1, 4, 4, 2, 2] + [len(documents)] * bool(documents)
        words = [*header, 0, 1, 2, 0, 3, len(tokens), 3, len(tokens) - 3, *documents]
        with open("a.idx", "wb") as file:
            file.write(b"TNTIDX\0\0" + struct.pack(f"<{len(words)}q", *words))
        tokens.tofile("a.bin")

    def test_the_legacy_index_of_megatron(self):
        tokens = sample(23, "int32")
        self.legacy(tokens, [0, 2])
        assert_windows(Tokens("a", 4), [tokens], 4)

    def test_fairseq_tokens_that_are_not_stored_as_they_are(self):
        self.legacy(sample(23, "int32") + 1, [])
        with pytest.raises(ValueError, match="a.idx: .*stored plus one"):
            Tokens("a", 4, dtype="int32")
        with open("a.idx", "wb") as file:
            file.write(b"HUFFIDX\0\0" + bytes(24))
        with pytest.raises(ValueError, match="a.idx: .*Huffman"):
            Tokens("a", 4, dtype="int32")

    @pytest.mark.parametrize(
        "start",
        [b"\x1f\x8b\x08\0", b"PK\3\4", b"\x93NUMPY", b"\x88\xd8\x34\1", b"some plain text, " * 4],
    )
    def test_an_index_outweighs_the_first_tokens(self, start):
        tokens = np.frombuffer(start.ljust(80), "uint16")
        assert_windows(Tokens(write_megatron("a", tokens), 4), [tokens], 4)

    def test_an_index_of_another_tool_is_never_read_as_tokens(self, tmp_path):
        tokens = sample(23, "uint16")
        tokens.tofile("a.bin")
        (tmp_path / "a.idx").write_bytes(bytes(100))
        assert_windows(Tokens("a.*", 4, dtype="uint16"), [tokens], 4)
        with pytest.raises(ValueError, match=r"a\.idx: this is not a Megatron index"):
            Tokens("a.*", 4)

    def test_a_megatron_index_without_its_data(self):
        os.remove(write_megatron("a", sample(9, "uint16")) + ".bin")
        with pytest.raises(ValueError, match=r"a\.idx: .*PREFIX\.bin"):
            Tokens("a", 4, dtype="uint16")

    @pytest.mark.parametrize(
        ("given", "length", "error", "message"),
        [
            (np.zeros(9), 2, ValueError, "must be integers"),
            (np.zeros(9, bool), 2, ValueError, "must be integers"),
            (np.zeros((3, 3), int), 2, ValueError, "flat"),
            (np.arange(9), 0, ValueError, "at least 1"),
            (np.arange(9), 2**64, ValueError, "too large"),
            (np.arange(9), "2", TypeError, "length must be an integer"),
        ],
    )
    def test_refusals(self, given, length, error, message):
        with pytest.raises(error, match=message):
            Tokens(given, length)


class TestAsObjects:
    def test_repr(self, tmp_path):
        rows = Rows([write_npy("a", sample((2, 3))), sample((4, 3))])
        assert repr(rows) == f"<Rows: 6 x (3,) float32, from '{tmp_path}/a' and 1 more>"
        assert repr(Tokens(np.arange(9), 4)) == "<Tokens: 2 x (4,) int64, from an array>"
        assert "not initialised" in repr(Rows.__new__(Rows))

    def test_files_are_pickled_by_path(self):
        data = np.asfortranarray(sample((5000, 4)))
        write_npy("s1", data)
        stored = pickle.dumps(Rows("s*"))
        write_npy("s2", data)  # the glob is not matched again
        assert len(stored) < 1000
        assert_same(read_column(pickle.loads(stored)), data)

    def test_options_and_arrays_are_pickled(self):
        tokens = sample(42, ">u2")
        tokens.tofile("flat")
        twin = pickle.loads(pickle.dumps(Tokens(["flat", tokens], 4, dtype=">u2")))
        assert_windows(twin, [tokens, tokens], 4)
        twin = pickle.loads(pickle.dumps(Rows(["flat", tokens], dtype=">u2", shape=(2, 3))))
        assert_same(read_column(twin), np.tile(tokens, 2).reshape(14, 2, 3))

    def test_a_pickle_notices_changed_files_and_newer_formats(self):
        stored = pickle.dumps(Rows(write_npy("a", sample(4))))
        write_npy("a", sample(5))
        with pytest.raises(ValueError, match="/a.* had 4 rows"):
            pickle.loads(stored)
        with pytest.raises(ValueError, match="newer cudamem"):
            restore(2)
