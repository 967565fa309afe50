"""The exporter's side: one thread that lends buffers to the processes that hold their handles.

The socket's name is abstract, so there is no file to clean up, and anyone can connect. A peer gets
nothing unless it is the same user and presents a token, which is a signature of the bytes that its
handle stands for. So a handle costs the exporter no memory, and cannot be widened.
"""

import contextlib
import hmac
import itertools
import os
import select
import socket
import threading
import time
import weakref
from dataclasses import dataclass, field

from cudamem.buffers.device import DeviceBuffer
from cudamem.driver.runtime_lock import fork_safe
from cudamem.ipc import wire
from cudamem.ipc.exports import Lease
from cudamem.ipc.wire import Channel, Grant, Verb
from cudamem.runtime.threads import relax_thread

PATIENCE = 60.0  # seconds for a new connection to present a token
MAX_STRANGERS = 256  # connections that have yet to; beyond that, the oldest goes

_starting = threading.Lock()
_server: "Server | None" = None


@dataclass
class _Peer:
    channel: Channel
    leases: dict[int, tuple[Lease, Grant]] = field(default_factory=dict)


class Server:
    """It never waits for a peer, so one that stalls holds up nobody else."""

    def __init__(self) -> None:
        self.address = f"\0cudamem-{os.getpid()}-{os.urandom(12).hex()}".encode()
        self._secret = os.urandom(32)
        self._count = itertools.count(1)
        self._serials = fork_safe(weakref.WeakKeyDictionary[DeviceBuffer, int]())
        self._roots = fork_safe(weakref.WeakValueDictionary[int, DeviceBuffer]())
        self._peers: dict[int, _Peer] = {}
        self._strangers: dict[int, float] = {}  # their deadlines, earliest first
        self._listener = Channel()
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._poll = select.poll()
        self._poll.register(self._listener, select.POLLIN)
        threading.Thread(target=self._run, name="cudamem-ipc", daemon=True).start()

    def grant(self, root: DeviceBuffer, offset: int, nbytes: int) -> Grant:
        """Return the right to some of a root buffer's bytes. It does not keep the buffer."""
        serial = self._serials.setdefault(root, next(self._count))
        self._roots[serial] = root
        return Grant(self.address, serial, offset, nbytes, self._sign(serial, offset, nbytes))

    def find(self, grant: Grant) -> DeviceBuffer | None:
        """Return the root buffer that a grant is for, unless it has been collected."""
        if not hmac.compare_digest(grant.token, self._sign(*grant[1:4])):
            raise PermissionError("the handle has been altered")
        return self._roots.get(grant.serial)

    def _sign(self, serial: int, offset: int, nbytes: int) -> bytes:
        return hmac.digest(self._secret, b"%d %d %d" % (serial, offset, nbytes), "sha256")

    def _run(self) -> None:
        relax_thread()
        while True:
            deadline = next(iter(self._strangers.values()), None)
            wait = None if deadline is None else max(deadline - time.monotonic(), 0) * 1000
            for number, _ in self._poll.poll(wait):
                if number in self._peers:
                    self._serve(number)
                else:
                    self._accept()
            for number, deadline in list(self._strangers.items()):
                if deadline <= time.monotonic() or len(self._strangers) > MAX_STRANGERS:
                    self._dismiss(number)

    def _accept(self) -> None:
        try:
            channel = Channel(self._listener.accept()[0].detach())
            welcome = channel.peer_is_same_user()
        except OSError:
            time.sleep(0.01)  # out of descriptors: the peer stays queued until one is free
            return
        if welcome:
            self._peers[channel.fileno()] = _Peer(channel)
            self._strangers[channel.fileno()] = time.monotonic() + PATIENCE
            self._poll.register(channel, select.POLLIN)
        else:
            channel.close()

    def _dismiss(self, number: int) -> None:
        peer = self._peers.pop(number)
        self._strangers.pop(number, None)
        self._poll.unregister(number)
        for lease, _ in peer.leases.values():
            lease.close()
        peer.channel.close()

    def _serve(self, number: int) -> None:
        peer = self._peers[number]
        try:
            # With no room for descriptors, the kernel closes any that were sent.
            request = peer.channel.recv(wire.REQUEST.size + 1)
        except BlockingIOError:
            return
        except OSError:
            request = b""
        if len(request) != wire.REQUEST.size or not request.startswith(wire.MAGIC):
            self._dismiss(number)
            return
        _, sequence, verb, name, *granted, start, end = wire.REQUEST.unpack(request)
        if verb == Verb.RELEASE:
            if name in peer.leases:
                peer.leases.pop(name)[0].close()
            return
        descriptors: list[int] = []
        try:
            if verb == Verb.OPEN and name not in peer.leases:
                payload, descriptors = self._open(peer, name, Grant(self.address, *granted))
            elif verb == Verb.PAGES and name in peer.leases:
                payload, descriptors = self._pages(*peer.leases[name], start, end)
            else:
                raise ValueError("the request makes no sense")
            peer.channel.put(wire.REPLY.pack(sequence, False) + payload, descriptors)
        except Exception as error:
            # A peer that does not read loses replies, but not leases: it may be using the memory.
            with contextlib.suppress(OSError):
                peer.channel.put(wire.REPLY.pack(sequence, True) + wire.pack_error(error))
        finally:
            wire.close_all(descriptors)

    def _open(self, peer: _Peer, name: int, grant: Grant) -> tuple[bytes, list[int]]:
        root = self.find(grant)
        self._strangers.pop(peer.channel.fileno(), None)
        lease = Lease(root)
        peer.leases[name] = lease, grant
        description, descriptors = lease.describe()
        return wire.DESCRIPTION.pack(*description), descriptors

    def _pages(self, lease: Lease, grant: Grant, start: int, end: int) -> tuple[bytes, list[int]]:
        if not grant.offset <= start < end <= grant.offset + grant.nbytes:
            raise PermissionError("the handle is not for those bytes")
        pages, descriptors = lease.export_pages(start, end, wire.BATCH)
        return b"".join(wire.PAGE.pack(*page) for page in pages), descriptors


def server() -> Server:
    """Return this process's server, starting it on first use."""
    global _server
    with _starting:
        if _server is None:
            _server = Server()
        return _server


def server_at(address: bytes) -> Server | None:
    """Return this process's server if `address` is its own."""
    return _server if _server is not None and _server.address == address else None
