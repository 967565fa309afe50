"""cm.load: files in, GPU arrays out."""

import json
import os
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support import GIB, MIB, random_bytes, run_script
from support.files import (
    RECORD,
    assert_same,
    entry,
    open_descriptors,
    sample,
    write_header,
    write_llmc,
    write_npy,
    write_safetensors,
    write_sharded,
)

import cudamem as cm
from cudamem.io import reading
from cudamem.io.formats import catalog

TENSORS = {
    "odd": sample(3, "uint8"),
    "weight": sample((4, 5), seed=1),
    "nothing": sample((0, 2), "int16"),
    "step": sample((), "int64", seed=2),
    "bïas": sample(5, "float16", seed=3),
}


@pytest.fixture
def model(tmp_path):
    return write_safetensors(tmp_path / "model.safetensors", TENSORS)


def assert_tensors(got, expected):
    assert list(got) == list(expected)
    for name, array in expected.items():
        assert_same(cm.asbuffer(got[name]).to_host(), array)


def blank(tensors):
    return {name: cm.DeviceBuffer.zeros(a.shape, a.dtype) for name, a in tensors.items()}


class Foreign:
    """Another library's array."""

    def __init__(self, buf):
        self.__dlpack__, self.__dlpack_device__ = buf.__dlpack__, buf.__dlpack_device__


class TestNpy:
    @pytest.mark.parametrize("order", "CF")
    @pytest.mark.parametrize("shape", [(), (7,), (4, 2, 3), (0, 3)])
    @pytest.mark.parametrize("dtype", ["u1", "f4", ">f8", ">c8", "?", ">U3", RECORD], ids=str)
    def test_what_numpy_wrote(self, tmp_path, dtype, shape, order):
        data = np.asarray(sample(shape, dtype), order=order)
        assert_same(cm.load(write_npy(tmp_path / "ré sumé.npy", data)).to_host(), data)

    @pytest.mark.parametrize("order", "CF")
    def test_many_staging_buffers_of_big_endian_items(self, tmp_path, order):
        data = np.asarray(np.arange(5_000_001, dtype=">u4").reshape(-1, 3), order=order)
        assert_same(cm.load(write_npy(tmp_path / "a", data)).to_host(), data)

    @pytest.mark.parametrize("order", "CF")
    def test_out_names_the_bfloat16_that_numpy_saved_as_void(self, tmp_path, order):
        data = np.asarray(sample((3, 2), ml_dtypes.bfloat16), order=order)
        out = cm.DeviceBuffer((3, 2), "bfloat16")
        assert cm.load(write_npy(tmp_path / "a", data), out=out) is out
        assert_same(out.to_host(), data)

    @pytest.mark.parametrize(
        ("saved", "wanted"),
        [
            *[("bfloat16", other) for other in ("float16", "int16", "uint16", "S2", "u1,u1")],
            *[("float8_e4m3fn", other) for other in ("uint8", "int8", "bool", "float8_e5m2")],
            *[("float8_e5m2", other) for other in ("uint8", "float8_e4m3fn", "float8_e5m2fnuz")],
            ("int4", "int8"),
            ("V4", "float32"),
        ],
    )
    def test_opaque_bytes_are_not_taken_for_another_type(self, tmp_path, saved, wanted):
        path = write_npy(tmp_path / "a", sample(4, saved))
        with pytest.raises(TypeError, match="/a has .*nothing is cast"):
            cm.load(path, out=cm.DeviceBuffer(4, wanted))
        with pytest.raises(ValueError, match="/a: .*nothing is cast"):
            cm.data.Rows(path, dtype=wanted)

    @pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz", "int4"])
    def test_out_names_the_narrow_type_that_numpy_saved(self, tmp_path, dtype):
        data = sample(4, dtype)
        out = cm.load(write_npy(tmp_path / "a", data), out=cm.DeviceBuffer(4, dtype))
        assert_same(out.to_host(), data)

    def test_the_one_fp8_that_numpy_records_needs_no_out(self, tmp_path):
        data = sample(4, "float8_e5m2")
        assert_same(cm.load(write_npy(tmp_path / "a", data)).to_host(), data)

    def test_byte_swapped_bfloat16_is_refused(self, tmp_path):
        path = write_npy(tmp_path / "a", sample(4, "bfloat16"))
        path.write_bytes(path.read_bytes().replace(b"<V2", b">V2"))
        with pytest.raises(ValueError, match="/a: .*byte-swapped"):
            cm.load(path, out=cm.DeviceBuffer(4, "bfloat16"))

    @pytest.mark.parametrize("name", ["a.npy", "a.npz"])
    def test_byte_swapped_items_over_64_kib_are_refused(self, tmp_path, name):
        def write(count, item=">u4"):
            data = sample(2 * count, item).view([("x", item, count)])
            (np.save if name == "a.npy" else np.savez)(tmp_path / name, data)
            return data

        def load():
            found = cm.load(tmp_path / name)
            return (found if name == "a.npy" else found["arr_0"]).to_host()

        for fitting in ((2**14,), (2**14 + 1, "<u4")):
            data = write(*fitting)
            assert_same(load(), data)
        write(2**14 + 1)
        with pytest.raises(ValueError, match=f"/{name}: .*65540 bytes are byte-swapped"):
            load()

    def test_an_llmc_shard_is_one_array(self, tmp_path):
        tokens = sample(9, "uint16")
        assert_same(cm.load(write_llmc(tmp_path / "a.bin", tokens)).to_host(), tokens)

    @pytest.mark.parametrize("options", [{"names": ["a"]}, {"out": {}}])
    def test_it_has_no_names(self, tmp_path, options):
        with pytest.raises(TypeError, match="/a holds one array"):
            cm.load(write_npy(tmp_path / "a", sample(2)), **options)


class TestSafetensors:
    def test_each_tensor_is_its_own_aligned_allocation(self, model, pool):
        loaded = cm.load(model, pool=pool)
        assert_tensors(loaded, TENSORS)
        assert all(buf.ptr % 256 == 0 and buf.pool is pool for buf in loaded.values())
        weight = loaded["weight"]
        del loaded
        cm.Device().synchronize()
        assert pool.stats().used_current == weight.nbytes

    def test_what_the_safetensors_package_wrote(self, tmp_path):
        package = pytest.importorskip("safetensors.numpy")
        kinds = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "bfloat16"]
        tensors = {kind: sample((2, 3), kind) for kind in kinds}
        package.save_file(tensors, tmp_path / "a", metadata={"format": "np"})
        assert_tensors(cm.load(tmp_path / "a", names=kinds), tensors)

    @pytest.mark.parametrize(
        ("code", "bits", "value"),
        [
            ("BF16", b"\xc0\x3f", 1.5),
            ("F8_E4M3", b"\x7e", 448),
            ("F8_E4M3FNUZ", b"\x7f", 240),
            ("F8_E5M2", b"\x3e", 1.5),
            ("F8_E5M2FNUZ", b"\x42", 1.5),
            ("F8_E8M0", b"\x80", 2),
        ],
    )
    def test_small_floats_have_their_values(self, tmp_path, code, bits, value):
        path = write_header(tmp_path / "a", {"x": entry(code, [1], 0, len(bits))}, bits)
        assert float(cm.load(path)["x"].to_host()[0]) == value

    def test_a_packed_dtype_can_be_skipped(self, tmp_path):
        header = {"packed": entry("F6_E2M3", [4], 0, 3), "x": entry("U8", [1], 3, 4)}
        path = write_header(tmp_path / "a", header, b"aabc")
        with pytest.raises(ValueError, match="/a: tensor 'packed' has the dtype 'F6_E2M3'.*names="):
            cm.load(path)
        assert cm.load(path, names="x")["x"].to_host().tobytes() == b"c"

    def test_names(self, model):
        wanted = {name: TENSORS[name] for name in ("step", "odd")}
        assert_tensors(cm.load(model, names=iter(["step", "odd", "step"])), wanted)
        assert cm.load(model, names=[]) == {}
        with pytest.raises(KeyError, match="model.safetensors has no tensor 'wieght'.*'weight'"):
            cm.load(model, names=["wieght"])

    # The simulator would take long to touch so much memory, so there the start is skipped.
    @pytest.mark.parametrize(
        "skipped", [pytest.param(0, marks=pytest.mark.gpu), 5 * GIB // 2 - MIB]
    )
    def test_beyond_2_gib_where_one_read_stops(self, tmp_path, skipped):
        end = 5 * GIB // 2
        header = {
            "skipped": entry("U8", [skipped], 0, skipped),
            "x": entry("U8", [end - skipped], skipped, end),
        }
        path = write_header(tmp_path / "a", header)
        start = path.stat().st_size
        offsets = [skipped, 2 * GIB - 4097, 2 * GIB - 4096, 2 * GIB, end - 1]
        marks = {at - skipped: mark for mark, at in enumerate(offsets, 1) if at >= skipped}
        with open(path, "r+b") as file:  # sparse
            for at, mark in marks.items():
                file.seek(start + skipped + at)
                file.write(bytes([mark]))
        with cm.MemPool() as pool, cm.load(path, names="x", pool=pool)["x"] as buf:
            assert {at: buf[at].to_host().item() for at in marks} == marks
        os.truncate(path, start + end - 1)
        with pytest.raises(ValueError, match="/a: the file is cut short"):
            cm.load(path)
        path.unlink()


class TestShards:
    SHARDS = ({"a": sample(3), "b": sample(4, "int8")}, {"c": sample((2, 2), seed=1)})

    @pytest.mark.parametrize(
        ("index", "name"), [(True, ""), (False, ""), (True, "model.safetensors.index.json")]
    )
    def test_a_folder_or_an_index(self, tmp_path, index, name):
        tensors = write_sharded(tmp_path, self.SHARDS, index)
        (tmp_path / "config.json").write_text("{}")
        (tmp_path / "._model.safetensors").write_text("left by macOS")
        assert_tensors(cm.load(tmp_path / name), tensors)

    def test_the_index_decides(self, tmp_path):
        tensors = write_sharded(tmp_path, self.SHARDS)
        write_safetensors(tmp_path / "consolidated.safetensors", {"a": sample(9), "z": sample(1)})
        assert_tensors(cm.load(tmp_path), tensors)

    def test_only_the_shards_that_are_needed_must_exist(self, tmp_path):
        write_sharded(tmp_path, self.SHARDS)
        (tmp_path / "model-00001-of-00002.safetensors").unlink()
        assert_tensors(cm.load(tmp_path, names=["c"]), self.SHARDS[1])
        with pytest.raises(FileNotFoundError, match="model-00001-of-00002"):
            cm.load(tmp_path)
        (tmp_path / "model.safetensors.index.json").unlink()
        with pytest.raises(ValueError, match=r"only 1 of the files model-\*-of-00002"):
            cm.load(tmp_path)

    def test_links_as_in_the_hugging_face_cache(self, tmp_path):
        tensors = write_sharded(tmp_path / "snapshot", self.SHARDS)
        for number, path in enumerate(list((tmp_path / "snapshot").iterdir())):
            path.rename(tmp_path / f"blob{number}")
            path.symlink_to(f"../blob{number}")
        assert_tensors(cm.load(tmp_path / "snapshot"), tensors)

    @pytest.mark.parametrize("shard", ["../model.safetensors", "{model}", "", "a\0b"])
    def test_a_shard_must_be_in_the_folder(self, tmp_path, model, shard):
        index = tmp_path / "folder" / "index.json"
        index.parent.mkdir()
        index.write_text(json.dumps({"weight_map": {"odd": shard.format(model=model)}}))
        with pytest.raises(ValueError, match="index.json: the shard .* not a file within"):
            cm.load(index)

    def test_ambiguous_and_empty_folders(self, tmp_path):
        with pytest.raises(FileNotFoundError, match="no .safetensors file"):
            cm.load(tmp_path)
        write_sharded(tmp_path, [{"a": sample(1)}] * 2, index=False)
        with pytest.raises(ValueError, match="00002.safetensors: tensor 'a' is also in .*00001-of"):
            cm.load(tmp_path)
        for name in ("m.safetensors.index.json", "m.safetensors.index.fp16.json"):
            (tmp_path / name).write_text("{}")
        with pytest.raises(ValueError, match="several indexes"):
            cm.load(tmp_path)

    def test_an_index_that_is_wrong_about_a_shard(self, tmp_path):
        write_sharded(tmp_path, self.SHARDS)
        write_safetensors(tmp_path / "model-00002-of-00002.safetensors", {"z": sample(1)})
        with pytest.raises(ValueError, match="00002.safetensors: it lacks tensor 'c'.*index.json"):
            cm.load(tmp_path)

    def test_more_shards_than_descriptors(self, tmp_path):
        write_sharded(tmp_path, [{f"t{n}": np.array([n])} for n in range(200)])
        script = f"""
            import os, resource
            cm.DeviceBuffer(1).to_host()
            limit = len(os.listdir("/proc/self/fd")) + 100
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
            print([buf.to_host().item() for buf in cm.load({str(tmp_path)!r}).values()])
        """
        assert run_script(script) == f"{list(range(200))}\n"


class TestOut:
    @pytest.mark.parametrize("wrap", [lambda buf: buf, Foreign], ids=["ours", "foreign"])
    def test_the_given_arrays_are_filled_and_returned(self, model, wrap):
        out = {name: wrap(buf) for name, buf in blank(TENSORS).items()}
        before = cm.get_pool().stats().allocations
        assert cm.load(model, out=out) is out
        assert cm.get_pool().stats().allocations == before
        assert_tensors(out, TENSORS)

    def test_its_keys_choose_unless_names_do(self, model):
        out = blank({name: TENSORS[name] for name in ("odd", "weight")})
        loaded = cm.load(model, names=["step", "odd"], out=out)
        assert_tensors(loaded, {name: TENSORS[name] for name in ("step", "odd")})
        assert loaded["odd"] is out["odd"]
        assert not out["weight"].to_host().any()
        assert_tensors(cm.load(model, out=out), {name: TENSORS[name] for name in out})

    @pytest.mark.parametrize(
        ("name", "make", "error", "message"),
        [
            ("weight", lambda: cm.DeviceBuffer((5, 4), "f4"), ValueError, r"shape \(5, 4\)"),
            ("weight", lambda: cm.DeviceBuffer((4, 5), "i4"), TypeError, "nothing is cast"),
            (
                "weight",
                lambda: cm.DeviceBuffer((4, 5), "f4").as_readonly(),
                ValueError,
                "read-only",
            ),
            ("weight", lambda: np.broadcast_to(np.float32(0), (4, 5)), ValueError, "read-only"),
            ("weight", lambda: None, TypeError, "not an array"),
            ("absent", lambda: cm.DeviceBuffer(1), KeyError, "has no tensor"),
        ],
    )
    def test_nothing_is_written_unless_all_fit(self, tmp_path, name, make, error, message):
        write_sharded(tmp_path, [{key: array} for key, array in TENSORS.items()])
        out = {"odd": cm.DeviceBuffer.zeros(3), name: make()}
        with pytest.raises(error, match=message) as caught:
            cm.load(tmp_path, out=out)
        assert repr(name) in str(caught.value)
        assert not out["odd"].to_host().any()

    def test_tied_weights_need_one_of_their_names(self, tmp_path):
        data = sample(4)
        buf = cm.DeviceBuffer(4, "f4")
        for stored in (["embed"], ["head"], ["embed", "head"]):
            buf.zero()
            path = write_safetensors(tmp_path / "a", dict.fromkeys(stored, data))
            loaded = cm.load(path, out={"embed": buf, "head": buf[:]})
            assert_tensors(loaded, {"embed": data, "head": data})

    @pytest.mark.parametrize("sharded", [False, True])
    def test_tied_weights_that_differ_are_refused(self, tmp_path, sharded, monkeypatch):
        monkeypatch.setattr(catalog, "MAX_KEPT_OPEN", 0)
        data = random_bytes(3 * MIB)
        tensors = {"other": sample(4), "embed": data, "twin": data, "head": data.copy()}
        tensors["head"][-1] ^= 1
        write_sharded(tmp_path, [{n: a} for n, a in tensors.items()] if sharded else [tensors])
        out = blank(tensors)
        out["twin"] = out["head"] = out["embed"]
        with pytest.raises(ValueError, match=r"out\['twin'\] and out\['head'\] .* differ"):
            cm.load(tmp_path, out=out)
        assert not any(buf.to_host().any() for buf in out.values())

    def test_tied_weights_are_compared_in_little_memory(self, tmp_path):
        data = random_bytes(16 * MIB)
        path = write_safetensors(tmp_path / "a", {"embed": data, "head": data})
        buf = cm.DeviceBuffer(data.nbytes)
        tracemalloc.start()
        try:
            cm.load(path, out={"embed": buf, "head": buf})
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 4 * MIB
        assert_same(buf.to_host(), data)

    def test_arrays_that_partly_overlap_are_refused(self, tmp_path):
        path = write_safetensors(tmp_path / "a", {"a": sample(4), "b": sample(4)})
        buf = cm.DeviceBuffer(6, "f4")
        with pytest.raises(ValueError, match=r"out\['a'\] and out\['b'\] overlap"):
            cm.load(path, out={"a": buf[:4], "b": buf[2:]})

    def test_it_follows_queued_work_on_each_stream(self, tmp_path):
        tensors = {name: random_bytes(MIB, seed) for seed, name in enumerate("ab")}
        out = {name: cm.DeviceBuffer(MIB, stream=cm.Stream()) for name in tensors}
        for buf in out.values():
            buf.memset(7, stream=cm.Stream())
        assert_tensors(cm.load(write_safetensors(tmp_path / "a", tensors), out=out), tensors)


class TestOptions:
    def test_stream(self, model):
        stream = cm.Stream()
        loaded = cm.load(model, stream=stream, device=0)
        assert all(buf.stream == stream for buf in loaded.values())
        assert_tensors(loaded, TENSORS)

    @pytest.mark.sim
    def test_another_device_opens_no_context_on_the_first(self, model):
        script = f"""
            loaded = cm.load({str(model)!r}, device=1)
            cm.load({str(model)!r}, out=loaded)
            cm.save("copy", loaded)
            ordinals = {{buf.device.ordinal for buf in loaded.values()}}
            print(ordinals, cm.testing.calls()["cuDevicePrimaryCtxRetain"])
        """
        assert run_script(script, CUDAMEM_SIM_DEVICES=2) == "{1} 1\n"

    @pytest.mark.parametrize(
        ("options", "error"),
        [
            ({"path": None}, TypeError),
            ({"path": 0}, TypeError),
            ({"names": 3}, TypeError),
            ({"dtype": "int8"}, TypeError),
            ({"dtype": "out"}, ValueError),
            ({"names": [None]}, TypeError),
            ({"out": [1]}, TypeError),
            ({"pool": 0}, TypeError),
            ({"output": "tensorflow"}, ValueError),
            ({"device": 2**32}, ValueError),
        ],
    )
    def test_bad_ones(self, model, options, error):
        with pytest.raises(error):
            cm.load(**{"path": model, **options})

    @pytest.mark.parametrize("name", ["model.safetensors", "fortran"])
    def test_the_bar_reaches_the_end(self, tmp_path, model, name, capsys):
        pytest.importorskip("tqdm")
        write_npy(tmp_path / "fortran", np.zeros((3, 4), order="F"))
        cm.load(tmp_path / name, progress=True)
        assert "100%" in capsys.readouterr().err

    def test_tqdm_is_needed_only_for_the_bar(self, model, monkeypatch):
        monkeypatch.setitem(sys.modules, "tqdm.auto", None)
        assert_tensors(cm.load(model), TENSORS)
        with pytest.raises(ImportError, match="pip install tqdm"):
            cm.load(model, progress=True)

    @pytest.mark.sim
    def test_a_new_pool_grows_in_one_step(self, tmp_path, pool):
        tensors = dict.fromkeys("abcd", np.zeros(2 * MIB, "u1"))
        path = write_safetensors(tmp_path / "a", tensors)
        before = cm.testing.calls().get("cuMemSetAccess", 0)
        cm.load(path, pool=pool)
        assert cm.testing.calls()["cuMemSetAccess"] == before + 1


class TestFailures:
    def before_each_read(self, monkeypatch, action):
        real = reading.read_file
        monkeypatch.setattr(reading, "read_file", lambda *a, **k: (action(), real(*a, **k)))

    def test_a_file_cut_short_during_the_load(self, model, pool, monkeypatch):
        self.before_each_read(monkeypatch, lambda: os.truncate(model, model.stat().st_size - 1))
        with pytest.raises(ValueError, match="model.safetensors") as caught:
            cm.load(model, pool=pool)
        cm.Device().synchronize()
        assert caught.traceback and pool.stats().used_current == 0

    def test_a_fortran_file_cut_short_during_the_load(self, tmp_path, monkeypatch):
        path = write_npy(tmp_path / "a.npy", np.zeros((512, 512), order="F"))
        real = reading.read_mapped
        monkeypatch.setattr(
            reading, "read_mapped", lambda *a, **k: (os.truncate(path, 0), real(*a, **k))
        )
        with pytest.raises(ValueError, match="a.npy"):
            cm.load(path)

    def test_a_file_replaced_during_the_load_is_read_as_it_was(self, model, monkeypatch):
        self.before_each_read(monkeypatch, lambda: cm.save(model, {"other": sample(99)}))
        assert_tensors(cm.load(model), TENSORS)

    def test_a_shard_replaced_while_it_was_closed(self, tmp_path, monkeypatch):
        write_sharded(tmp_path, TestShards.SHARDS)
        last = tmp_path / "model-00002-of-00002.safetensors"
        monkeypatch.setattr(catalog, "MAX_KEPT_OPEN", 1)
        self.before_each_read(monkeypatch, lambda: cm.save(last, {"c": sample(4)}))
        with pytest.raises(ValueError, match="00002.safetensors: the file has changed"):
            cm.load(tmp_path)

    def test_running_out_of_memory_keeps_nothing(self, tmp_path):
        path = write_safetensors(tmp_path / "a", dict.fromkeys("abc", np.zeros(2 * MIB, "u1")))
        with cm.MemPool(max_size=4 * MIB) as pool:
            with pytest.raises(cm.OutOfMemoryError) as caught:
                cm.load(path, pool=pool)
            assert caught.traceback and pool.stats().used_current == 0

    def test_no_descriptor_stays_open(self, tmp_path):
        write_sharded(tmp_path, TestShards.SHARDS)
        cm.load(tmp_path)
        before = open_descriptors()
        cm.load(tmp_path)
        with pytest.raises(KeyError) as caught:
            cm.load(tmp_path, names=["a", "absent"])
        assert caught.traceback and open_descriptors() == before


@pytest.mark.gpu
class TestOtherLibraries:
    @pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
    def test_output_and_back(self, tmp_path, library):
        pytest.importorskip(library)
        tensors = {name: TENSORS[name] for name in ("odd", "weight", "bïas")}
        loaded = cm.load(write_safetensors(tmp_path / "a", tensors), output=library)
        assert all(type(array).__module__.startswith(library) for array in loaded.values())
        cm.save(tmp_path / "b", loaded)
        assert_tensors(cm.load(tmp_path / "b"), tensors)

    def test_into_and_from_parameters(self, tmp_path):
        torch = pytest.importorskip("torch")
        old, new = (torch.nn.Linear(4, 3).to("cuda", torch.bfloat16) for _ in range(2))
        cm.save(tmp_path / "a", dict(old.named_parameters()))
        assert cm.load(tmp_path / "a", out=dict(new.named_parameters()))["bias"] is new.bias
        assert torch.equal(new.weight, old.weight) and new.weight.requires_grad

    def test_fp8_agrees_with_the_safetensors_package(self, tmp_path):
        torch = pytest.importorskip("torch")
        package = pytest.importorskip("safetensors.torch")
        values = torch.tensor([1.5, -2.0, 448.0])
        package.save_file({"x": values.to(torch.float8_e4m3fn)}, tmp_path / "a")
        cm.save(tmp_path / "b", cm.load(tmp_path / "a", output="torch"))
        assert torch.equal(package.load_file(tmp_path / "b")["x"].float(), values)

    def test_into_cupy(self, tmp_path):
        cupy = pytest.importorskip("cupy")
        out = cupy.empty((4, 5), "float32")
        assert cm.load(write_npy(tmp_path / "a", TENSORS["weight"]), out=out) is out
        assert_same(out.get(), TENSORS["weight"])
