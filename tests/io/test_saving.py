"""cm.save: others can read what it writes, and a failure leaves the old file whole."""

import errno
import os
import signal
import stat
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import KIB, MIB, random_bytes, run_python, run_script
from support.files import RECORD, assert_same, io_count, open_descriptors, sample
from support.strided import Twins

import cudamem as cm
from cudamem.io import writing

PLACES = {
    "device": cm.DeviceBuffer.from_host,
    "pinned": cm.PinnedHostBuffer.from_host,
    "host": lambda array: array,
    "fortran": lambda array: np.asarray(array, order="F"),
}
VIEWS = {
    "transposed": lambda a: a.transpose(2, 0, 1),
    "columns": lambda a: a[:, 1:4],
    "stepped": lambda a: a[::2, :, ::3].transpose(1, 0, 2),
    "reversed": lambda a: a[::-1, :, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0, :, :1], (3, 5, 90)),
}
SMALL_FLOATS = [
    "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
    "float8_e8m0fnu",
]  # fmt: skip


@pytest.fixture
def path(tmp_path):
    """A file that is already there."""
    (tmp_path / "ré sumé").write_bytes(b"old")
    return tmp_path / "ré sumé"


def assert_untouched(path):
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == [path.name]


class TestNpy:
    @pytest.mark.parametrize("place", PLACES)
    @pytest.mark.parametrize("shape", [(), (4, 2, 3), (0, 3)])
    @pytest.mark.parametrize("dtype", ["?", ">f4", "M8[s]", RECORD, [("名", "i2")]], ids=str)
    def test_numpy_reads_it(self, path, dtype, shape, place):
        data = sample(shape, dtype)
        cm.save(path, PLACES[place](data))
        assert_same(np.load(path), data)
        assert (path.stat().st_size - data.nbytes) % 64 == 0

    @pytest.mark.parametrize("place", [*PLACES.values(), lambda array: array[::-1].copy()[::-1]])
    @pytest.mark.parametrize("save", [cm.save, lambda *given: cm.save_async(*given).result()])
    def test_padding_is_written_as_zeros(self, path, monkeypatch, save, place):
        monkeypatch.setattr(writing, "PIECE_BYTES", 4096)  # so that pieces start within items
        inner = np.dtype([("n", "u1"), ("x", "u2")], align=True)
        table = np.full(1000 * 11, 255, "u1").view([("a", "u1"), ("b", "u2"), ("c", inner, 2)])
        save(path, place(table[["a", "c"]]))
        assert np.load(path).dtype == table[["a", "c"]].dtype
        assert path.read_bytes().endswith(b"\n" + (b"\xff\0\0" + b"\xff\0\xff\xff" * 2) * 1000)

    def test_a_header_too_long_for_version_1(self, path):
        data = sample(2, [(f"column_{n}", "u1") for n in range(4000)])
        cm.save(path, data)
        assert_same(np.load(path, max_header_size=MIB), data)

    @pytest.mark.parametrize("dtype", [*SMALL_FLOATS, [("x", "bfloat16")]], ids=str)
    def test_a_dtype_that_it_would_lose_is_refused(self, path, dtype):
        with pytest.raises(TypeError, match="cannot record.*safetensors"):
            cm.save(path, cm.DeviceBuffer(2, dtype))
        assert_untouched(path)


class TestSafetensors:
    def test_the_package_reads_it(self, path):
        package = pytest.importorskip("safetensors")
        kinds = ["?", "u1", "u2", "u4", "u8", "i1", "i2", ">i4", "i8", "f2", "f4", "f8"]
        shapes = [(), (3,), (2, 3), (0, 2)]
        tensors = {f"é {kind} {shape}": sample(shape, kind) for kind in kinds for shape in shapes}
        for place in PLACES.values():
            cm.save(path, {name: place(a) for name, a in tensors.items()}, metadata={"step": "7"})
            with package.safe_open(path, "numpy") as file:
                assert (file.metadata(), set(file.keys())) == ({"step": "7"}, set(tensors))
                for name, array in tensors.items():
                    assert_same(file.get_tensor(name), array)

    @pytest.mark.parametrize("dtype", [*SMALL_FLOATS, "complex64"])
    def test_other_dtypes_come_back(self, path, dtype):
        buf = cm.DeviceBuffer.from_host(random_bytes(16)).view(dtype)
        cm.save(path, {"x": buf})
        assert_same(cm.load(path)["x"].to_host(), buf.to_host())

    def test_names_keep_their_order_and_data_is_aligned(self, path):
        tensors = {"z": np.full(3, 1, "u1"), "a": np.full(1, 0x0202020202020202, "u8")}
        cm.save(path, tensors)
        assert list(cm.load(path)) == ["z", "a"]
        assert path.read_bytes().index(b"\2" * 8) % 8 == 0

    def test_no_tensors(self, path):
        cm.save(path, {})
        assert cm.load(path) == {}

    @pytest.mark.parametrize(
        ("value", "metadata", "error", "message"),
        [
            (None, None, TypeError, "NoneType is not an array"),
            (np.array([None]), None, TypeError, "Python objects"),
            (np.zeros(1), {"a": "b"}, TypeError, "no metadata"),
            ({"x": np.zeros(1, "c16")}, None, TypeError, r"\['x'\]: it is complex128"),
            ({}, {"cudamem.tree": "{}"}, ValueError, "is reserved"),
            ({"__metadata__": np.zeros(1)}, None, ValueError, "reserves"),
            ({}, {"step": 7}, TypeError, "all str"),
        ],
    )
    def test_refusals(self, path, value, metadata, error, message):
        with pytest.raises(error, match=message):
            cm.save(path, value, metadata=metadata)
        assert_untouched(path)

    def test_a_closed_buffer_is_named(self, path):
        with cm.DeviceBuffer(4) as buf:
            pass
        with pytest.raises(ValueError, match=r"\['x'\]: .*closed"):
            cm.save(path, {"x": buf})


class TestNames:
    @pytest.mark.parametrize("value", [sample(3), {"x": sample(3)}], ids=["array", "dict"])
    @pytest.mark.parametrize(
        "end", ["npz", "NPZ", "pt", "pth", "h5", "pkl", "npy.gz", "safetensors.zst", "json", "gguf"]
    )
    def test_one_that_promises_another_format_is_refused(self, path, end, value):
        path = path.rename(path.with_name(f"x.{end}"))
        with pytest.raises(ValueError, match=f"x.{end}: the name promises"):
            cm.save(path, value)
        assert_untouched(path)

    def test_our_two_formats_are_not_confused(self, tmp_path):
        with pytest.raises(ValueError, match=r"end the name in \.safetensors"):
            cm.save(tmp_path / "x.npy", {"x": sample(3)})
        with pytest.raises(ValueError, match=r"end the name in \.npy"):
            cm.save(tmp_path / "x.safetensors", sample(3))
        assert os.listdir(tmp_path) == []

    def test_the_name_behind_a_link_counts(self, tmp_path):
        (tmp_path / "latest").symlink_to("x.npz")
        with pytest.raises(ValueError, match="x.npz: the name promises"):
            cm.save(tmp_path / "latest", {})

    @pytest.mark.parametrize("name", ["npz", "x.bin", "x.ckpt-1", "x.npz.tmp", "lr0.001"])
    def test_a_neutral_one_takes_either(self, tmp_path, name):
        cm.save(tmp_path / name, sample(3))
        assert_same(np.load(tmp_path / name), sample(3))
        cm.save(tmp_path / name, {"x": sample(3)})
        assert list(cm.load(tmp_path / name)) == ["x"]


class TestPieces:
    @given(
        st.lists(st.tuples(st.sampled_from(list(PLACES)), st.integers(0, 40)), max_size=6),
        st.sampled_from(["u2", ">u2", ">f8"]),
    )
    def test_any_mix_of_sizes(self, path, monkeypatch, mix, dtype):
        monkeypatch.setattr(writing, "PIECE_BYTES", 37)
        arrays = {str(seed): sample((2, n, 2), dtype, seed) for seed, (_, n) in enumerate(mix)}
        cm.save(path, {name: PLACES[mix[int(name)][0]](array) for name, array in arrays.items()})
        for name, buf in cm.load(path).items():
            assert_same(buf.to_host(), arrays.pop(name))
        assert not arrays

    @pytest.mark.parametrize("piece", [5, 44, 4096])
    @pytest.mark.parametrize("view", VIEWS)
    def test_a_strided_gpu_array(self, path, monkeypatch, view, piece):
        monkeypatch.setattr(writing, "PIECE_BYTES", piece)
        twins = Twins((4, 5, 70), "u2", VIEWS[view])
        cm.save(path, twins.array)
        assert_same(np.load(path), twins.view)

    def test_a_large_file_is_written_past_the_page_cache(self, path):
        data = random_bytes(24 * MIB + 5)
        cm.save(path, {"a": cm.DeviceBuffer.from_host(data), "b": data[:-7]})
        before = io_count("read_bytes")
        assert path.read_bytes().endswith(data.tobytes() + data[:-7].tobytes())
        if (count := io_count("read_bytes") - before) == 0:
            pytest.skip("this file system keeps files in memory")
        assert count >= 40 * MIB

    @pytest.mark.parametrize("rows", [256, 2560])
    def test_host_memory_is_the_same_at_ten_times_the_size(self, path, monkeypatch, rows):
        monkeypatch.setattr(writing, "PIECE_BYTES", 64 * KIB)
        data = random_bytes(rows * 4 * KIB).reshape(rows, -1)
        tensors = {"device": cm.DeviceBuffer.from_host(data), "host": data.T}
        cm.save(path, {"warm": tensors["device"][0]})
        pinned = cm.pinned_pool()
        pinned.reset_used_high()
        before = pinned.stats().used_high
        tracemalloc.start()
        try:
            cm.save(path, tensors)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 256 * KIB
        assert pinned.stats().used_high - before == writing.WRITERS * 64 * KIB
        loaded = cm.load(path)
        assert_same(loaded["device"].to_host(), data)
        assert_same(loaded["host"].to_host(), data.T)

    def test_a_pool_that_is_asleep_is_refused(self, path, pool):
        buf = pool.allocate(64)
        pool.sleep()
        for tree in (buf, [buf[:40], buf[20:]]):
            with pytest.raises(RuntimeError, match="asleep"):
                cm.save(path, tree)
        pool.wake()
        assert_untouched(path)

    def test_it_follows_queued_work(self, path):
        buf = cm.DeviceBuffer.zeros(MIB)
        buf.memset(7, stream=cm.Stream())
        cm.save(path, buf)
        assert (np.load(path) == 7).all()

    def test_it_works_at_exit(self, path):
        run_script(f"""
            import atexit
            atexit.register(cm.save, {str(path)!r}, cm.DeviceBuffer.full(3, 7, "int32"))
        """)
        assert np.load(path).tolist() == [7, 7, 7]


class TestReplacing:
    def test_the_data_is_on_disk_before_the_name_is(self, path, monkeypatch):
        seen = []

        def fsync(descriptor):
            seen.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.read_bytes() == b"old"))

        monkeypatch.setattr(os, "fsync", fsync)
        cm.save(path, sample(3))
        assert seen == [(False, True), (True, False)]
        assert os.listdir(path.parent) == [path.name]

    def test_permissions(self, path):
        path.chmod(0o604)
        cm.save(path, sample(3))
        cm.save(path.with_name("new"), sample(3))
        path.with_name("usual").touch()
        assert stat.S_IMODE(path.stat().st_mode) == 0o604
        assert path.with_name("new").stat().st_mode == path.with_name("usual").stat().st_mode

    @pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
    def test_a_read_only_file_is_not_replaced(self, path):
        path.chmod(0o444)
        with pytest.raises(PermissionError, match="sumé"):
            cm.save(path, sample(3))
        assert_untouched(path)

    def test_a_link_is_written_through(self, path):
        link = path.with_name("latest")
        link.symlink_to(path.name)
        cm.save(link, sample(3))
        assert link.is_symlink()
        assert_same(np.load(path), sample(3))

    def test_the_longest_name(self, tmp_path):
        cm.save(tmp_path / ("n" * 255), sample(3))
        assert os.listdir(tmp_path) == ["n" * 255]

    def test_what_is_not_a_file_is_left_alone(self, tmp_path):
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(ValueError, match="pipe: .*not a regular file"):
            cm.save(tmp_path / "pipe", sample(3))
        with pytest.raises(IsADirectoryError):
            cm.save(tmp_path, sample(3))
        with pytest.raises(FileNotFoundError, match="no/such"):
            cm.save(tmp_path / "no" / "such", sample(3))
        assert os.listdir(tmp_path) == ["pipe"]

    @pytest.mark.parametrize("nbytes", [MIB, 32 * MIB])
    def test_running_out_of_room(self, path, nbytes):
        script = f"""
            import resource
            buf = cm.DeviceBuffer.zeros({nbytes})
            cm.save("warm", buf)
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, 2**19))
            try:
                cm.save({str(path)!r}, buf)
            except OSError as error:
                print(error.errno, error.filename)
        """
        assert run_script(script) == f"{errno.EFBIG} {path}\n"
        assert_untouched(path)

    @pytest.mark.parametrize("step", ["fsync", "replace"])
    @pytest.mark.parametrize(
        "error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr
    )
    def test_a_failure_at_any_step(self, path, monkeypatch, step, error):
        def fail(*arguments):
            raise type(error)(*error.args)

        buf = cm.DeviceBuffer.zeros(8)
        before = open_descriptors()
        with monkeypatch.context() as patch, pytest.raises(type(error)):
            patch.setattr(os, step, fail)
            cm.save(path, buf)
        assert open_descriptors() == before
        assert_untouched(path)

    def test_a_file_system_without_unnamed_files(self, path, monkeypatch):
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # as an old kernel reads the flag
        cm.save(path, sample(3))
        assert_same(np.load(path), sample(3))
        assert os.listdir(path.parent) == [path.name]

    @pytest.mark.parametrize("unnamed", [True, False])
    @pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOTSUP, errno.EPERM])
    def test_a_mount_without_rename_takes_only_new_files(self, path, monkeypatch, code, unnamed):
        def refuse(*arguments):
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(os, "replace", refuse)
        if not unnamed:
            monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
        with pytest.raises(OSError, match="sumé"):
            cm.save(path, sample(3))
        assert_untouched(path)
        cm.save(path.with_name("new"), sample(3))
        assert_same(np.load(path.with_name("new")), sample(3))
        assert sorted(os.listdir(path.parent)) == ["new", path.name]

    def test_ctrl_c_stops_the_threads(self, path):
        script = f"""
            import signal
            from cudamem.io import writing
            writing.PIECE_BYTES = 4096
            endless = np.broadcast_to(np.zeros(2, "u1")[::-1], (2**28, 2))
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            cm.save("warm", endless[:1])
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                cm.save({str(path)!r}, endless)
            except KeyboardInterrupt:
                print("stopped")
        """
        assert run_script(script) == "stopped\n"
        assert_untouched(path)

    @pytest.mark.sim
    @pytest.mark.parametrize("nth", [1, 2, 4])
    def test_a_driver_failure(self, path, monkeypatch, nth):
        monkeypatch.setattr(writing, "PIECE_BYTES", 32)
        buf = cm.DeviceBuffer.zeros(200)
        with cm.testing.fail("cuMemcpyDtoHAsync", nth), pytest.raises(cm.CudaError):
            cm.save(path, buf)
        assert_untouched(path)

    def test_a_crash(self, path):
        script = (
            "import os, numpy, cudamem\n"
            "os.fsync = lambda descriptor: os.kill(os.getpid(), 9)\n"
            f"cudamem.save({str(path)!r}, numpy.zeros(9))"
        )
        assert run_python("-c", script).returncode == -signal.SIGKILL
        assert path.read_bytes() == b"old"
        try:
            os.close(os.open(path.parent, os.O_WRONLY | os.O_TMPFILE))
        except OSError:
            pytest.skip("this file system has no unnamed files")
        assert_untouched(path)
