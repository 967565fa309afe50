"""The exporter's socket: who is served, and what bad peers and failing calls leave behind."""

import contextlib
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, run_script
from support.buffers import settle, values
from support.peer import eventually, leases, open_files, other  # noqa: F401
from support.sharing import POOLS

import cudamem as cm
from cudamem.ipc import server, wire
from cudamem.ipc.links import RemoteLease

# ruff: noqa: F811


def altered(handle, **changes):
    restore, (*fields, grant) = handle.__reduce__()
    return restore(*fields, wire.Grant(*grant)._replace(**changes))


def connect():
    """A bare connection to this process's own server."""
    client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    client.settimeout(20)
    client.connect(server.server().address)
    return client


def is_dismissed(client):
    with contextlib.suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


def request(handle, verb, start=0, end=0):
    return wire.REQUEST.pack(wire.MAGIC, 1, verb, 1, *handle._fields.grant[1:], start, end)


@pytest.fixture
def buf(pool):
    with cm.DeviceBuffer.full(6 * MIB, 1, "uint8", pool=pool) as made:
        yield made


class TestWhoIsServed:
    @pytest.mark.parametrize("change", [{"token": bytes(32)}, {"nbytes": MIB}, {"serial": 0}])
    def test_not_an_altered_handle(self, other, buf, change):
        other("kept = handle.open()", handle=buf[:10].ipc_handle())
        handle = altered(buf[:10].ipc_handle(), **change)
        with pytest.raises(PermissionError, match="altered"):
            other("handle.open()", handle=handle)
        with pytest.raises(PermissionError, match="altered"):
            handle.open()
        assert leases() == 1

    def test_only_the_pages_under_the_slice(self, buf):
        lease = RemoteLease(buf[3 * MIB :][:10].ipc_handle()._fields.grant, time.monotonic() + 20)
        with lease.open(), lease.pages(3 * MIB, 3 * MIB + 10) as pages:
            assert [page[:2] for page in pages] == [(2 * MIB, 2 * MIB)]
        with pytest.raises(PermissionError, match="not for those bytes"), lease.pages(0, 10):
            pass
        lease.release()
        assert eventually(lambda: not leases())

    def test_not_another_user_even_with_the_handle(self, other, buf, monkeypatch):
        handle, user = buf.ipc_handle(), os.geteuid()
        monkeypatch.setattr(os, "geteuid", lambda: user + 1)
        with pytest.raises(ConnectionError, match="another user's"):
            other("handle.open()", handle=handle)

    def test_nor_is_another_users_server_trusted(self, other, buf):
        source = """
            from unittest import mock
            with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
                handle.open()
        """
        with pytest.raises(PermissionError, match="another user's process"):
            other(source, handle=buf.ipc_handle())


class TestBadPeers:
    @pytest.mark.parametrize("rubbish", [b"?", bytes(wire.REQUEST.size), wire.MAGIC * 1000])
    def test_rubbish_ends_the_connection_and_its_descriptors_are_closed(self, rubbish):
        server.server()
        before = open_files()
        with connect() as client, open(os.devnull) as extra:
            socket.send_fds(client, [rubbish], [extra.fileno()])
            assert is_dismissed(client)
        assert eventually(lambda: open_files() <= before)

    def test_those_that_stall_hold_up_nobody_and_leak_nothing(self, other, buf):
        handle = buf.ipc_handle()
        other("handle.open().close(); cm.Device().synchronize()", handle=handle)
        before = open_files()
        with connect(), connect() as deaf:
            deaf.send(request(handle, wire.Verb.OPEN))
            for verb in [wire.Verb.OPEN, 99] * 300 + [wire.Verb.PAGES] * 5:
                deaf.send(request(handle, verb, 0, 10))
            assert values(other("handle.open().to_host()")) == {1}
        other.forget()
        assert eventually(lambda: not leases() and open_files() <= before)

    @pytest.mark.parametrize("limit", ["PATIENCE", "MAX_STRANGERS"])
    def test_one_that_shows_no_token_is_dismissed(self, monkeypatch, limit):
        monkeypatch.setattr(server, limit, 0)
        with connect() as client:
            assert is_dismissed(client)

    def test_a_stopped_exporter_times_out_and_works_again_later(self, other):
        other("bufs = [cm.DeviceBuffer.full(10, n, 'uint8') for n in (1, 2)]")
        first, second = other("[buf.ipc_handle() for buf in bufs]")
        kept = first.open()
        os.kill(other.process.pid, signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, other.process.pid, os.WSTOPPED | os.WNOWAIT)
            with pytest.raises(TimeoutError, match="did not answer"):
                first.open(timeout=0.01)
        finally:
            os.kill(other.process.pid, signal.SIGCONT)
        assert (values(second.open()), values(kept)) == ({2}, {1})
        other("from support.peer import eventually, leases")
        settle()
        assert other("eventually(lambda: leases() == 1)")


@pytest.mark.sim
class TestFailingCalls:
    @pytest.mark.parametrize(
        ("kind", "function", "nth"),
        [
            ("pages", "cuMemAddressReserve", 1),
            ("pages", "cuMemImportFromShareableHandle", 2),
            ("pages", "cuMemMap", 2),
            ("pages", "cuMemSetAccess", 2),
            ("slabs", "cuIpcOpenMemHandle", 1),
            ("driver", "cuMemPoolImportFromShareableHandle", 1),
            ("driver", "cuMemPoolImportPointer", 1),
        ],
    )
    def test_in_the_importer(self, other, kind, function, nth):
        other(f"buf = cm.DeviceBuffer.full(5 << 20, 1, 'uint8', pool={POOLS[kind]})")
        handle = other("buf.ipc_handle()")
        assert values(handle.open()[:1]) == {1}
        settle()
        before = cm.testing.handles(), open_files()
        with cm.testing.fail(function, nth), pytest.raises(cm.CudaError, match="UNKNOWN"):
            handle.open()
        settle()
        assert (cm.testing.handles(), open_files()) == before
        other("from support.peer import eventually, leases")
        assert other("eventually(lambda: not leases())")

    @pytest.mark.parametrize(
        ("kind", "function", "nth"),
        [
            ("pages", "cuMemExportToShareableHandle", 2),
            ("slabs", "cuIpcGetMemHandle", 1),
            ("driver", "cuMemPoolExportToShareableHandle", 1),
            ("driver", "cuMemPoolExportPointer", 1),
        ],
    )
    def test_in_the_exporter(self, other, kind, function, nth):
        buf = cm.DeviceBuffer.full(5 * MIB, 1, "uint8", pool=eval(POOLS[kind]))
        other("handle.open().close(); cm.Device().synchronize()", handle=buf.ipc_handle())
        before = open_files()
        failing = cm.testing.fail(function, nth, cm.OutOfMemoryError)
        with failing, pytest.raises(cm.OutOfMemoryError, match="exporting process") as caught:
            other("handle.open()")
        assert caught.value.name == "CUDA_ERROR_OUT_OF_MEMORY"
        assert values(other("handle.open()[:1].to_host()")) == {1}
        other.forget()
        assert eventually(lambda: open_files() <= before)


def test_leases_end_even_if_the_socket_was_full_when_the_importer_let_go(other):
    other("from support.peer import eventually, leases; pool = cm.MemPool()")
    other("bufs = [pool.allocate(8) for _ in range(600)]")
    held = [handle.open() for handle in other("[buf.ipc_handle() for buf in bufs]")]
    os.kill(other.process.pid, signal.SIGSTOP)
    try:
        del held[1:]
        settle()
    finally:
        os.kill(other.process.pid, signal.SIGCONT)
    assert other("eventually(lambda: leases() == 1)")


def test_threads_open_and_close_at_once(other):
    pools = ", ".join(POOLS.values())
    other(f"bufs = [cm.DeviceBuffer.full(5 << 20, 2, 'uint8', pool=pool) for pool in ({pools})]")
    handles = other("[buf[n << 20 :][:9].ipc_handle() for buf in bufs for n in range(5)]")

    def read(handle):
        with handle.open() as part:
            return values(part)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, handles * 2)) == [{2}] * 30


@pytest.mark.sim
def test_a_buffer_opens_on_the_device_that_it_is_on():
    run_script(
        """
        from support.peer import Peer
        buf = cm.DeviceBuffer.full(10, 3, "uint8", device=1)
        with Peer() as other:
            other("buf = handle.open()", handle=buf.ipc_handle())
            assert other("buf.device.uuid, buf.to_host()[0]") == (cm.Device(1).uuid, 3)
        """,
        CUDAMEM_SIM_DEVICES=2,
    )


def test_a_fork_and_an_exit_with_memory_shared_both_ways_are_silent():
    run_script(
        """
        import os, warnings
        from support.peer import Peer, leases
        from cudamem.ipc import wire
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        other, buf = Peer(), cm.DeviceBuffer.full(10, 3, "uint8")
        handle = buf.ipc_handle()
        other("held = handle.open(); buf = cm.DeviceBuffer.zeros(10)", handle=handle)
        other("from support.peer import leases")
        theirs = other("buf.ipc_handle()").open()
        if os.fork() == 0:
            assert {channel.fileno() for channel in wire._channels} == {-1}
            for action in (handle.open, buf.ipc_handle):
                try:
                    action()
                    os._exit(1)
                except cm.CudaError as error:
                    assert "fork" in str(error)
            del theirs, buf
            os._exit(0)
        assert os.wait()[1] == 0
        assert (leases(), other("leases()"), other("handle.open().to_host()[0]")) == (1, 1, 3)
        theirs.fill(1)
        assert os.listdir() == []
        """,
        PYTHONWARNINGS="always::ResourceWarning",
    )
