"""Columns of Arrow data, Hugging Face data sets, .npz and safetensors files, read in place."""

import os
import pickle
import sys

import numpy as np
import pytest
from support.documents import make_documents, read_documents, write_arrow
from support.files import open_descriptors, sample, write_safetensors
from support.loaders import assert_serves, joined

from cudamem.data import Documents, Loader, Rows, Tokens

DOCS = make_documents([3, 9, 0, 4, 20, 2, 1, 6], "int32")
LISTS = [each.tolist() for each in DOCS]
GRID = sample((8, 2, 3))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pa():
    return pytest.importorskip("pyarrow")


@pytest.fixture
def datasets():
    module = pytest.importorskip("datasets")
    module.disable_progress_bars()
    return module


def follow_advice(read, name):
    """Run the line that an error gives."""
    with pytest.raises(ValueError, match=f"/{name}: .*convert it") as caught:
        read(name)
    exec(str(caught.value).partition("convert it")[2].partition("with")[2].lstrip(": "), {"np": np})


class TestNamedArrays:
    def test_npz_shards_in_any_order_of_bytes_and_axes(self):
        np.savez("1.npz", y=np.arange(3), x=GRID[:3].astype(">f4"))
        np.savez("2.npz", x=np.asfortranarray(GRID[3:]), y=np.arange(3, 8))
        assert_serves(Rows("*.npz", column="x"), GRID)
        assert_serves(pickle.loads(pickle.dumps(Rows("*.npz", column="y"))), np.arange(8))

    def test_safetensors_with_no_alignment(self, tmp_path):
        tokens = np.arange(41, dtype="int16")
        path = write_safetensors(tmp_path / "a", {"odd": np.ones(1, "u1"), "x": GRID, "t": tokens})
        assert_serves(Rows(path, column="x"), GRID)
        [(inputs, _)] = Loader(Tokens(path, 4, column="t"), 10)
        assert inputs.to_host().ravel().tolist() == list(range(40))

    def test_a_lone_array_needs_no_name(self):
        np.savez("a.npz", GRID)
        assert_serves("a.npz", GRID)

    def test_a_column_that_is_missing_or_not_chosen(self):
        np.savez("a.npz", x=GRID, y=GRID)
        np.save("a.npy", GRID)
        with pytest.raises(ValueError, match=r"a\.npz: it has no column 'z', among 'x', 'y'"):
            Rows("a.npz", column="z")
        with pytest.raises(ValueError, match=r"a\.npz: .*\('x', 'y'\); choose one with column="):
            Rows("a.npz")
        for single in ("a.npy", GRID):
            with pytest.raises(ValueError, match="single array, so it has no column 'x'"):
                Rows(single, column="x")

    def test_the_advice_on_compressed_npz_works(self):
        np.savez_compressed("a.npz", x=GRID)
        follow_advice(Rows, "a.npz")
        assert_serves("out.npz", GRID)


@pytest.mark.parametrize("stream", [True, False])
class TestArrowFiles:
    def test_each_kind_of_column(self, pa, stream):
        flat, numbers = GRID.reshape(8, 6), np.arange(8)
        cases = {
            "lists": (GRID.astype("f8").tolist(), GRID.astype("f8")),
            "large": (pa.array(list(flat), pa.large_list(pa.float32())), flat),
            "fixed": (pa.FixedSizeListArray.from_arrays(flat.ravel(), 6), flat),
            "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(GRID), GRID),
            **{each: (numbers.astype(each),) * 2 for each in ("u1", "f2", "M8[ms]", "m8[s]")},
            "flag": (numbers % 3 == 0,) * 2,
        }
        columns = {name: given for name, (given, _) in cases.items()} | {"text": [None] * 8}
        write_arrow("a", columns, 3, stream)
        for name, (_, expected) in cases.items():
            assert_serves(Rows("a", column=name), expected)

    def test_documents_in_shards_keep_no_file_open(self, pa, stream):
        write_arrow("1", {"ids": DOCS}, 3, stream)
        write_arrow("2", {"ids": pa.array([], pa.list_(pa.int8()))}, 3, stream)
        write_arrow("3", {"ids": pa.array(LISTS, pa.large_list(pa.uint16()))}, 1, stream)
        before = open_descriptors()
        docs = Documents("?")
        assert open_descriptors() == before
        assert read_documents(docs) == LISTS * 2

    def test_token_windows_cross_record_batches(self, stream):
        write_arrow("a", {"t": np.arange(41, dtype="int32")}, 3, stream)
        assert joined(y for _, y in Loader(Tokens("a", 4), 3)).ravel().tolist() == [*range(1, 41)]

    @pytest.mark.parametrize("codec", ["lz4", "zstd"])
    def test_the_advice_on_compression_works(self, stream, codec):
        write_arrow("a", {"ids": DOCS}, 3, stream, compression=codec)
        follow_advice(Documents, "a")
        assert read_documents(Documents("out.arrow")) == LISTS

    def test_damage_anywhere_is_harmless_or_names_the_file(self, tmp_path, stream):
        path = write_arrow(tmp_path / "a", {"ids": DOCS[:2]}, 4, stream)
        good, refused = path.read_bytes(), 0
        for place in range(0, len(good), 2):
            path.write_bytes(good[:place] + b"\xff" * 2 + good[place + 2 :])
            try:
                assert len(read_documents(Documents(path))) <= 2
            except ValueError as error:
                assert str(error).startswith(str(path))
                refused += 1
        assert refused > 50

    def test_a_negative_number_of_rows(self, tmp_path, stream):
        path, rows = write_arrow(tmp_path / "a", {"n": [1] * 77}, 99, stream), b"M" + bytes(7)
        good = path.read_bytes()
        for damaged in (good.replace(rows, b"\xff" * 8), (b"\xff" * 8).join(good.rsplit(rows, 1))):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="/a: .*damaged"):
                Rows(path)

    def test_lists_that_cannot_hold_tokens_are_no_documents(self, stream, pa):
        write_arrow("a", {"ids": pa.array([[]], pa.list_(pa.int8(), 0))}, 4, stream)
        with pytest.raises(ValueError, match="/a: .*hold no tokens"):
            Documents("a")

    def test_a_cut_anywhere_is_an_error(self, stream):
        write_arrow("a", {"ids": DOCS}, 4, stream)
        for size in range(os.path.getsize("a") - 8, 8, -8):
            os.truncate("a", size)
            with pytest.raises(ValueError, match="/a: "):
                Documents("a")

    @pytest.mark.parametrize(
        ("new", "place"),
        [(2, "row 1: .*from 3 to 2"), (10**6, "row 1: .*to 1000000, in 16 values")],
    )
    def test_damaged_offsets_are_named(self, tmp_path, stream, new, place):
        data = write_arrow(tmp_path / "a", {"ids": DOCS}, 4, stream).read_bytes()
        old, new = (np.array([0, 3, third, 12, 16], "<i4").tobytes() for third in (12, new))
        (tmp_path / "a").write_bytes(data.replace(old, new))
        with pytest.raises(ValueError, match=f"/a: column 'ids', {place}"):
            Documents("a")


class TestArrow:
    @pytest.mark.parametrize("read", [Rows, Documents])
    @pytest.mark.parametrize("bad", [None, [1, None]])
    def test_a_null_is_named(self, read, bad):
        write_arrow("a", {"x": [[1, 2]] * 7 + [bad, [3, 4]]})
        with pytest.raises(ValueError, match="/a: column 'x', row 7: it is null or holds a null"):
            read("a")

    @pytest.mark.parametrize(
        ("values", "read", "message"),
        [
            ([1, None], Rows, "row 1: it is null"),
            (LISTS, Rows, "row 1: it has a list of 9 where the first has 3.*Documents"),
            ([[[1], [2]], [[3], []]], Rows, "row 1: it has a list of 0"),
            (["text"], Documents, "holds string.*tokenize"),
            ([{"bytes": b""}], Rows, "holds struct.*decode"),
            ([[0.5]], Documents, "must be integers"),
            (LISTS, lambda path: Tokens(path, 2), r"Packed\(Documents"),
            ([1], lambda path: Rows(path, dtype="f8"), "nothing is cast"),
        ],
    )
    def test_refusals(self, values, read, message):
        with pytest.raises(ValueError, match=f"/a: .*{message}"):
            read(write_arrow("a", {"x": values}))

    def test_streams_that_were_joined_with_cat(self, tmp_path):
        path = write_arrow(tmp_path / "a", {"x": [1]})
        path.write_bytes(path.read_bytes() * 2)
        with pytest.raises(ValueError, match="after the end of its Arrow stream"):
            Rows(path)

    @pytest.mark.parametrize("name", ["parquet", "orc"])
    def test_the_advice_on_encoded_tables_works(self, pa, name):
        pytest.importorskip(f"pyarrow.{name}").write_table(pa.table({"ids": DOCS}), "it's")
        follow_advice(Documents, "it's")
        assert read_documents(Documents("out.arrow")) == LISTS

    def test_without_pyarrow_the_extra_is_named(self, monkeypatch):
        write_arrow("a", {"x": [1]})
        monkeypatch.setitem(sys.modules, "pyarrow", None)
        with pytest.raises(ImportError, match=r"/a: .*cudamem\[arrow\]"):
            Rows("a")

    def test_slices_in_memory(self, pa):
        pairs = pa.FixedSizeListArray.from_arrays(np.arange(20), 2)
        table = pa.table({"ids": [None, *LISTS, None], "pairs": pairs, "flag": [False, True] * 5})
        table = pa.concat_tables([table[1:4], table[4:9]])
        assert read_documents(Documents(table, column="ids")) == LISTS
        assert read_documents(Documents([table["ids"], pa.array(LISTS)[3:]])) == LISTS + LISTS[3:]
        assert_serves(table["pairs"], np.arange(2, 18).reshape(8, 2))
        assert_serves(pickle.loads(pickle.dumps(Rows(table["flag"]))), np.arange(1, 9) % 2 == 1)

    def test_a_file_that_is_written_again(self):
        with Loader(write_arrow("a", {"x": np.arange(8)}, 3), 4) as loader:
            list(loader)
            write_arrow("a", {"pad": np.zeros(8), "x": np.arange(8)})
            with pytest.raises(ValueError, match="several columns"):
                list(loader)
            write_arrow("a", {"x": -np.arange(8)}, 1)
            assert joined(loader).tolist() == list(range(0, -8, -1))


class TestDatasets:
    @pytest.fixture
    def dataset(self, datasets):
        made = datasets.Dataset.from_dict({"ids": DOCS, "label": range(8), "grid": list(GRID)})
        made.cast_column("grid", datasets.Array2D((2, 3), "float32")).save_to_disk(
            "d", num_shards=3
        )
        return datasets.load_from_disk("d")

    def test_each_way_of_choosing_rows_is_honoured(self, datasets, dataset):
        shuffled = dataset.shuffle(seed=0)
        for view in (
            dataset,
            shuffled,
            dataset.select(range(2, 7)),
            dataset.select([5, 5, 0]),
            shuffled.train_test_split(3, seed=0)["test"],
            dataset.filter(lambda row: row["label"] % 2),
            dataset.filter(lambda row: False),
            datasets.concatenate_datasets([dataset, shuffled]),
            dataset.map(lambda row: {"ids": row["ids"][:2], "label": -row["label"]}),
            dataset.rename_columns({"ids": "old"}).add_column("ids", LISTS[::-1]),
        ):
            expected = view.to_dict()
            assert read_documents(Documents(view, column="ids")) == expected["ids"]
            if len(view):
                assert_serves(Rows(view, column="label"), np.array(expected["label"]))
                assert_serves(Rows(view, column="grid"), np.array(expected["grid"], "f4"))

    def test_its_columns_its_folder_its_files_and_lists_of_them(self, dataset):
        picked = dataset.select([6, 1]).with_format("numpy")
        assert read_documents(Documents(picked["ids"])) == [LISTS[6], LISTS[1]]
        docs = Documents(["d", picked, "d/*.arrow"], column="ids")
        assert read_documents(docs) == [*LISTS, LISTS[6], LISTS[1], *LISTS]
        assert read_documents(pickle.loads(pickle.dumps(docs[8:10]))) == [LISTS[6], LISTS[1]]

    def test_it_is_not_copied(self, dataset):
        shards = Documents(dataset.shuffle(), column="ids")._columns[0].shards
        values = [chunk.values.to_numpy() for chunk in dataset.data["ids"].chunks]
        assert all(map(np.shares_memory, (shard.array for shard in shards), values))

    def test_a_null_counts_only_if_it_is_selected(self, datasets):
        dataset = datasets.Dataset.from_dict({"ids": [[1], None, [2, 3]]})
        assert read_documents(Documents(dataset.select([2, 0]))) == [[2, 3], [1]]
        with pytest.raises(ValueError, match="the Dataset: column 'ids', row 2: it is null"):
            Documents(dataset.select([2, 0, 1]))

    def test_refusals(self, datasets, dataset):
        splits = datasets.DatasetDict(train=dataset)
        splits.save_to_disk("splits")
        for given, error, message in [
            (dataset, ValueError, r"Dataset in /.*\.arrow: it has several columns"),
            (splits, TypeError, r"choose one of \['train'\]"),
            ("splits", ValueError, "several splits"),
            (dataset.to_iterable_dataset(), TypeError, "prefetch"),
            (dataset.with_transform(dict), ValueError, "has a transform"),
        ]:
            with pytest.raises(error, match=message):
                Loader(given, 2)
