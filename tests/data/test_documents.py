"""Documents finds each document, whatever holds it; Packed and Padded lose none of its tokens."""

import os
import pickle
import struct

import numpy as np
import pytest
from support import KIB
from support.documents import (
    EOS,
    assert_batch,
    joined_rows,
    make_documents,
    offsets_of,
    on_host,
    packed_batch,
    padded_batch,
    read_documents,
    write_indexed,
)
from support.files import write_llmc

import cudamem as cm
from cudamem.data import Documents, Loader, Packed, Padded, Rows, boundaries

DOCS = make_documents([3, 9, 1, 4, 20, 2])
LISTS = [each.tolist() for each in DOCS]
FLAT = np.concatenate(DOCS)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def batches(source, batch_size, **options):
    with Loader(source, batch_size, **options) as loader:
        return [on_host(batch) for batch in loader]


class TestInMemory:
    def test_arrays_lists_and_bytes_of_any_widths(self):
        given = [np.array([1, 2], ">u2"), [], [-3], b"ab", np.array([2**40], "u8"), range(2)]
        expected = [[1, 2], [], [-3], [97, 98], [2**40], [0, 1]]
        assert read_documents(Documents(given)) == expected

    def test_an_array_of_objects_and_a_matrix(self):
        assert read_documents(Documents(np.array(DOCS, object))) == LISTS
        matrix = np.arange(12).reshape(3, 4)
        assert read_documents(Documents(matrix.T)) == matrix.T.tolist()

    def test_a_matrix_without_columns_is_refused_before_its_rows_are_listed(self):
        with pytest.raises(ValueError, match="hold no tokens"):
            Documents(np.empty((2**50, 0), "u1"))

    def test_more_than_are_joined_at_once(self):
        docs = Documents([np.full(n % 3, n, "u2" if n < 5000 else "i4") for n in range(9000)])
        assert read_documents(docs[[2, 4097, 8999]]) == [[2, 2], [4097] * 2, [8999] * 2]

    @pytest.mark.parametrize("bad", [None, "text", [1.5], [[1]], [[1], [2, 3]], 7, [1, None]])
    def test_a_bad_document_is_named(self, bad):
        with pytest.raises(ValueError, match="document 2 "):
            Documents([[1], [2], bad])

    def test_flat_tokens_need_their_ends(self):
        with pytest.raises(ValueError, match="nothing says where its documents end"):
            Documents(FLAT)


class TestOffsets:
    def test_in_an_array_or_a_file_and_across_shards(self):
        FLAT[:7].tofile("1.bin")
        FLAT[7:].tofile("2.bin")
        np.save("offsets.npy", offsets_of(DOCS).astype(">u4"))
        for offsets in (offsets_of(DOCS).tolist(), "offsets.npy"):
            docs = Documents("*.bin", offsets=offsets, dtype="uint16")
            assert read_documents(docs) == read_documents(pickle.loads(pickle.dumps(docs))) == LISTS

    def test_they_are_copied(self):
        offsets = offsets_of(DOCS)
        docs = Documents(FLAT, offsets=offsets)
        offsets[:] = 10**12
        assert read_documents(docs) == LISTS

    @pytest.mark.parametrize(
        ("offsets", "message"),
        [
            ([0, 5, 4, 39], "fall from 5 to 4 at position 2"),
            (np.array([0, 5, 4, 39], "u8"), "fall from 5 to 4 at position 2"),
            (
                [0, 40, 41],
                r"offset 40, at position 1, is past the end of the 39 tokens in /.*a\.npy",
            ),
            ([0, 5], "must run from 0 to 39"),
            ([-1, 39], "must run from 0 to 39"),
            ([0.0, 39.0], "integers"),
            ([[0, 39]], "flat"),
            (np.zeros(0, int), "flat"),
        ],
    )
    def test_bad_ones_are_named(self, offsets, message):
        np.save("a.npy", FLAT)
        np.save("offsets.npy", offsets)
        with pytest.raises(ValueError, match=f"the offsets: .*{message}"):
            Documents("a.npy", offsets=offsets)
        with pytest.raises(ValueError, match=rf"offsets\.npy: .*{message}"):
            Documents("a.npy", offsets="offsets.npy")


class TestEndTokens:
    @pytest.mark.parametrize("at_once", [4, 2**21])
    def test_a_document_ends_with_one_or_with_its_shard(self, tmp_path, monkeypatch, at_once):
        monkeypatch.setattr(boundaries, "_SCANNED_AT_ONCE", at_once)
        shards = [write_llmc(tmp_path / "a", FLAT[:-1]), FLAT[:0], FLAT.astype(">i8"), FLAT[:2]]
        expected = [*LISTS[:-1], LISTS[-1][:-1], *LISTS, LISTS[0][:2]]
        assert read_documents(Documents(shards, eos=EOS)) == expected

    @pytest.mark.parametrize("eos", [0, -1, 2**16 + 1])
    def test_one_that_never_comes_is_a_mistake(self, eos):
        with pytest.raises(ValueError, match=f"none of the tokens is {eos}"):
            Documents(FLAT, eos=eos)

    def test_it_goes_with_no_other_ends(self):
        with pytest.raises(ValueError, match="not both"):
            Documents(FLAT, eos=EOS, offsets=[0, 39])
        with pytest.raises(ValueError, match=r"a\.bin: it marks its own documents"):
            Documents(write_indexed("a", DOCS), eos=EOS)

    def test_an_array_that_is_refilled_is_scanned_again(self):
        tokens = np.array([5, 1, 6, 7, 1])
        with Loader(Packed(Documents(tokens, eos=1), 5), 1) as loader:
            list(loader)
            tokens[:] = 8, 8, 8, 1, 1
            [batch] = loader
            assert batch["position_ids"].to_host().tolist() == [[0, 1, 2, 3, 0]]

    def test_a_file_that_is_written_again_is_scanned_again(self):
        np.save("a.npy", np.array([5, 1, 6, 7, 1]))
        with Loader(Padded(Documents("a.npy", eos=1)), 2) as loader:
            list(loader)
            np.save("b.npy", np.array([8, 8, 8, 1, 1]))
            os.replace("b.npy", "a.npy")
            [batch] = loader
            assert batch["input_ids"].to_host().tolist() == [[8, 8, 8, 1], [1, 0, 0, 0]]
            np.save("a.npy", np.array([1, 1, 1]))
            with pytest.raises(ValueError, match=r"a\.npy: .*2 x documents have become 3"):
                list(loader)


class TestMegatron:
    @pytest.mark.parametrize("legacy", [False, True])
    def test_sentences_are_joined_into_their_documents(self, legacy):
        docs = Documents(write_indexed("a", DOCS, [0, 2, 2, 4], legacy))
        joined = [LISTS[0] + LISTS[1], [], LISTS[2] + LISTS[3]]
        assert read_documents(docs) == joined + LISTS[4:]

    def test_shards_and_fairseq(self):
        write_indexed("1", DOCS, range(7))
        write_indexed("2", [each.astype("int32") for each in DOCS])
        assert read_documents(Documents("*.idx")) == LISTS * 2

    @pytest.mark.parametrize("marks", [[0, 4, 2, 6], [0, 4, 7], [0, 4, -1]])
    def test_bad_document_bounds(self, marks):
        with pytest.raises(ValueError, match=r"a\.idx: it is damaged: document 1 "):
            Documents(write_indexed("a", DOCS, marks))

    @pytest.mark.parametrize(("place", "sequence"), [(34 + 4, 1), (34 + 24 + 16, 2)])
    def test_bad_sequences(self, place, sequence):
        with open(write_indexed("a", DOCS, range(7)) + ".idx", "r+b") as index:
            index.seek(place)
            index.write(struct.pack("<i", -2))
        with pytest.raises(ValueError, match=rf"a\.idx: it is damaged: sequence {sequence} "):
            Documents("a")

    def test_a_new_index_counts_from_the_next_loop(self):
        with Loader(Padded(Documents(write_indexed("a", DOCS, [0, 1, 6]))), 1) as loader:
            assert [batch["input_ids"].shape[1] for batch in loader] == [3, 36]
            os.replace(write_indexed("b", DOCS, [0, 2, 6]) + ".idx", "a.idx")
            assert [batch["input_ids"].shape[1] for batch in loader] == [12, 27]


class TestPacked:
    def test_a_batch_spelled_out(self):
        [batch] = batches(Packed(Documents([[1, 2, 3], [4, 5], [6]]), 4, pad=9), 2)
        assert {name: np.asarray(each).tolist() for name, each in batch.items()} == {
            "input_ids": [[1, 2, 3, 4], [5, 6, 9, 9]],
            "labels": [[-100, 2, 3, -100], [-100, -100, -100, -100]],
            "position_ids": [[0, 1, 2, 0], [0, 0, 0, 1]],
            "cu_seqlens": [0, 3, 4, 5, 6, 8, 8],
            "max_seqlen": 3,
        }

    @pytest.mark.parametrize("split", [True, False])
    def test_cu_seqlens_has_one_length(self, split):
        found = batches(Packed(Documents(DOCS), 8, split=split), 3)
        assert len({len(batch["input_ids"]) for batch in found}) == 2
        assert len({batch["cu_seqlens"].shape for batch in found}) == 1

    def test_rows_that_take_several_threads_and_files(self):
        docs = make_documents(np.random.default_rng(0).integers(0, 30 * KIB, 12), "int32")
        write_indexed("1", docs[:5])
        write_indexed("2", docs[5:])
        rows = joined_rows(docs, 20 * KIB)
        [batch] = batches(Packed(Documents(["1", "2"]), 20 * KIB), len(rows))
        assert_batch(batch, packed_batch(rows, 20 * KIB))

    @pytest.mark.parametrize("by_length", [False, True])
    def test_best_fit_wastes_little_of_a_long_tail_and_cuts_only_what_cannot_fit(self, by_length):
        lengths = np.random.default_rng(0).lognormal(4, 1.2, 6000).astype(int) + 1
        lengths = np.sort(lengths) if by_length else lengths
        offsets = np.cumsum([0, *lengths])
        docs = Documents(np.arange(offsets[-1]), offsets=offsets)
        [batch] = batches(Packed(docs, 256, split=False, pad=-1), 10**4)
        ids, starts = batch["input_ids"].ravel(), batch["position_ids"].ravel() == 0
        assert np.mean(ids < 0) < 0.02
        assert np.array_equal(np.sort(ids[ids >= 0]), np.arange(offsets[-1]))
        cuts = [np.arange(*offsets[n : n + 2], 256) for n in range(len(lengths))]
        assert np.array_equal(np.sort(ids[starts & (ids >= 0)]), np.concatenate(cuts))

    @pytest.mark.parametrize("split", [True, False])
    def test_a_vast_document_takes_no_memory(self, split):
        tokens = np.broadcast_to(np.uint8(7), 2**50 + 3)
        packed = Packed(Documents(tokens, offsets=[0, len(tokens)]), 4, split=split)
        assert len(packed) == 2**48 + 1
        assert batches(packed[-2:], 2)[0]["input_ids"].tolist() == [[7] * 4, [7, 7, 7, 0]]

    @pytest.mark.parametrize("split", [True, False])
    def test_no_tokens_make_no_rows(self, split):
        for docs in (Documents([[], []]), Documents(DOCS)[:0]):
            assert batches(Packed(docs, 4, split=split, seed=1), 2) == []

    def test_columns_of_equal_lengths_are_packed_alike(self):
        both = [Packed(Documents([d + n for d in DOCS]), 8, split=False, seed=3) for n in (0, 50)]
        for first, second in batches(tuple(both), 2, shuffle=True):
            real = first["input_ids"] > 0
            assert np.array_equal(first["input_ids"][real] + 50, second["input_ids"][real])

    def test_a_batch_past_the_reach_of_int32_is_refused(self):
        tokens = np.broadcast_to(np.uint8(7), 2**32)
        with pytest.raises(ValueError, match="too large for cu_seqlens"):
            Loader(Packed(Documents(tokens, offsets=[0, 2**32]), 2**20), 2**11)


class TestPadded:
    def test_each_batch_is_as_wide_as_it_needs(self):
        found = batches(Padded(Documents(DOCS), pad=-1, multiple=4), 2)
        assert [batch["input_ids"].shape for batch in found] == [(2, 12), (2, 4), (2, 20)]
        assert_batch(found[2], padded_batch(DOCS[4:], None, -1, 4))

    def test_one_long_document_does_not_set_the_memory_of_every_batch(self):
        docs = Documents([[1]] * 200 + [np.ones(32 * KIB, "u1")] + [[1]] * 200)
        before = cm.pinned_pool().stats().used_current
        with Loader(Padded(docs), 4) as loader:
            assert sum(int(batch["attention_mask"].to_host().sum()) for batch in loader) == 33168
            assert cm.pinned_pool().stats().used_current - before < 2 * 4 * 32 * KIB * 16


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda docs: Loader(docs, 2), TypeError, r"Packed\(docs, length\) or Padded"),
        (lambda docs: Packed(DOCS, 4), TypeError, "takes Documents"),
        (lambda docs: Packed(Rows(FLAT), 4), TypeError, "not Rows"),
        (lambda docs: Padded(Packed(docs, 4)), TypeError, "not Packed"),
        (lambda docs: Packed(docs, 0), ValueError, "length"),
        (lambda docs: Packed(docs, 2**31), ValueError, "length"),
        (lambda docs: Packed(docs, 4, pad=None), TypeError, "pad must be an integer"),
        (lambda docs: Padded(docs, 0), ValueError, "max_length"),
        (lambda docs: Padded(docs, multiple=0), ValueError, "multiple"),
        (lambda docs: docs.__init__([[1]]), TypeError, "already initialised"),
        (lambda docs: Documents(np.zeros(4), eos=0), ValueError, "must be integers"),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        make(Documents(DOCS))
