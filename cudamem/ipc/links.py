"""An importer's connection to one exporter, and the leases that it holds there.

All leases share the connection, so that a thousand buffers cost one descriptor. The exporter ends
them all when it closes, as it does when the last one goes or the importer dies.
"""

import _thread
import contextlib
import itertools
import math
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator

from cudamem.driver.runtime_lock import fork_safe
from cudamem.ipc import wire
from cudamem.ipc.wire import Channel, Description, Grant, Verb

_GONE = (
    "the process that exported this buffer has exited, or is another user's, or is on another "
    "machine or in another network namespace"
)

_links: "weakref.WeakValueDictionary[bytes, Link]" = fork_safe(weakref.WeakValueDictionary())
_numbers = itertools.count(1)


def _pause(deadline: float, longest: float = 3600) -> float:
    """Return how many seconds to wait next, or raise if the deadline has passed."""
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError("the process that exported this buffer did not answer in time")
    return min(left, longest)


class Link:
    """A connection, which any thread may ask through."""

    # `tell` runs in finalisers: while threading's locks are held, or this module's names are gone.
    _start_thread = staticmethod(_thread.start_new_thread)
    _QUIETLY = socket.MSG_NOSIGNAL

    def __init__(self, address: bytes, deadline: float) -> None:
        self.channel = Channel()
        self._turn = threading.Lock()
        self._backlog: deque[bytes] = deque()
        self._sending = threading.Lock()  # held for the thread that empties the backlog
        while True:
            try:
                self.channel.connect(address)
                break
            except BlockingIOError:  # its queue is full
                time.sleep(_pause(deadline, 0.01))
            except ConnectionError:
                raise ConnectionError(_GONE) from None
        # Anyone can take a dead exporter's address, and must get no token nor give us memory.
        if not self.channel.peer_is_same_user():
            self.channel.close()
            raise PermissionError("this buffer's handle leads to another user's process")

    def _wait(self, event: int, deadline: float) -> None:
        poll = select.poll()
        poll.register(self.channel, event)
        while not poll.poll(_pause(deadline) * 1000):
            pass

    def _put(self, request: bytes, deadline: float) -> None:
        while True:
            try:
                return self.channel.put(request)
            except BlockingIOError:
                self._wait(select.POLLOUT, deadline)

    def tell(self, request: bytes) -> None:
        """Send a request that has no reply. If the socket is full, a thread does the waiting."""
        try:
            self.channel.send(request, self._QUIETLY)
        except BlockingIOError:
            self._backlog.append(request)
        except OSError:
            return  # the exporter is gone, and every lease with it
        if self._backlog and self._sending.acquire(blocking=False):
            try:
                self._start_thread(self._send_backlog, ())
            except RuntimeError:  # the next request tries again, and closing ends every lease
                self._sending.release()

    def _send_backlog(self) -> None:
        while True:
            while self._backlog:
                with contextlib.suppress(OSError):
                    self._put(self._backlog.popleft(), math.inf)
            self._sending.release()
            if not (self._backlog and self._sending.acquire(blocking=False)):
                return

    def ask(self, sequence: int, request: bytes, deadline: float) -> tuple[bytes, list[int]]:
        """Return the reply to a request. The caller closes the descriptors."""
        while not self._turn.acquire(timeout=_pause(deadline)):
            pass
        try:
            return self._exchange(sequence, request, deadline)
        except ConnectionError:
            raise ConnectionError(_GONE) from None
        finally:
            self._turn.release()

    def _exchange(self, sequence: int, request: bytes, deadline: float) -> tuple[bytes, list[int]]:
        self._put(request, deadline)
        while True:
            self._wait(select.POLLIN, deadline)
            reply, descriptors = self.channel.take()
            if len(reply) < wire.REPLY.size:
                wire.close_all(descriptors)
                raise ConnectionError
            answered, failed = wire.REPLY.unpack_from(reply)
            if answered == sequence and not failed:
                return reply[wire.REPLY.size :], descriptors
            wire.close_all(descriptors)
            if answered == sequence:
                raise wire.unpack_error(reply[wire.REPLY.size :])


class RemoteLease:
    """A hold on another process's buffer. `release` must follow, even if `open` fails."""

    def __init__(self, grant: Grant, deadline: float) -> None:
        self._link: Link | None = _links.get(grant.address) or Link(grant.address, deadline)
        self._grant = grant
        self._deadline = deadline
        self._name = next(_numbers)
        # Made now, since `release` may run while the interpreter is being taken apart.
        self._farewell = self._request(0, Verb.RELEASE)

    def _request(self, sequence: int, verb: Verb, start: int = 0, end: int = 0) -> bytes:
        fields = self._grant[1:]
        return wire.REQUEST.pack(wire.MAGIC, sequence, verb, self._name, *fields, start, end)

    @contextlib.contextmanager
    def _ask(self, verb: Verb, *extent: int) -> Iterator[tuple[bytes, list[int]]]:
        assert self._link is not None
        sequence = next(_numbers)
        request = self._request(sequence, verb, *extent)
        payload, descriptors = self._link.ask(sequence, request, self._deadline)
        try:
            # Only now: the exporter soon drops a connection that has shown no good token.
            _links.setdefault(self._grant.address, self._link)
            yield payload, descriptors
        finally:
            wire.close_all(descriptors)

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[Description, list[int]]]:
        """Start the lease, and lend the block a description with its descriptors."""
        with self._ask(Verb.OPEN) as (payload, descriptors):
            yield Description(*wire.DESCRIPTION.unpack(payload)), descriptors

    @contextlib.contextmanager
    def pages(self, start: int, end: int) -> Iterator[list[tuple[int, int, int]]]:
        """Lend the block the offset, size and descriptor of the first pages under those bytes."""
        with self._ask(Verb.PAGES, start, end) as (payload, descriptors):
            pages = zip(wire.PAGE.iter_unpack(payload), descriptors, strict=True)
            yield [(offset, size, descriptor) for (offset, size), descriptor in pages]

    def release(self) -> None:
        """End the lease without waiting."""
        link, self._link = self._link, None
        if link is not None:
            link.tell(self._farewell)
