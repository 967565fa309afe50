"""Keeping batches on their way: gathered into a ring of pinned buffers, then sent to the device.

Only the consumer's own calls talk to the driver. Between them the helper threads gather, and the
stream copies. Nothing is read past an epoch's end, since the sources may change between loops.
"""

from collections import deque
from collections.abc import Sequence
from math import prod
from typing import Any

from cudamem.buffers.device import DeviceBuffer
from cudamem.buffers.pinned import PinnedHostBuffer
from cudamem.data.columns import Column
from cudamem.data.fields import Fields
from cudamem.data.gathering import Gathering
from cudamem.data.sampling import Schedule, Step
from cudamem.io.outputs import Output, Upload
from cudamem.runtime.device import Device
from cudamem.runtime.event import Event
from cudamem.runtime.stream import Stream

_AHEAD_BYTES = 128 << 20
_FIRST_RESPITE = 64  # steps after a shortage of memory, until the full depth is tried again


class _Staging:
    """Pinned room for one batch, and the event after its last copy."""

    def __init__(self, columns: Sequence[Column], rows: int, device: Device) -> None:
        self.targets = [PinnedHostBuffer((rows, *each.shape), each.dtype) for each in columns]
        self.copied = Event(device)


class Pipeline:
    """Reads up to `depth` steps ahead of the one asked for; None chooses by the batch's size."""

    def __init__(self, fields: Fields, batch_size: int, depth: int | None, output: Output) -> None:
        self._fields, self._output = fields, output
        self._stream = Stream(output.device)
        self._rows = min(batch_size, fields.rows)
        nbytes = self._rows * sum(prod(each.shape) * each.dtype.itemsize for each in fields.columns)
        fitting = min(max(_AHEAD_BYTES // max(nbytes, 1), 2), 16)
        self._wanted = fitting if depth is None else depth
        self._respite = _FIRST_RESPITE
        self._restore_depth()
        self._seed: int | None = None
        self._planned: Step | None = None
        self._checked = 0  # of the batches sent, those whose files are known not to have changed
        self._idle: deque[_Staging] = deque()  # oldest copy first
        self._gathering: deque[tuple[Step, _Staging, Gathering]] = deque()
        self._sent: deque[tuple[Step, list[Upload]]] = deque()

    def _restore_depth(self) -> None:
        self.depth, self._cramped_for = self._wanted, 0
        # Two more than the batches ahead, so that the link is kept busy while those are gathered.
        self._most_staging = self.depth + 2

    def _count_cramped_step(self) -> None:
        self._cramped_for += 1
        if self._cramped_for > self._respite:
            self._respite *= 2  # a try that fails waits for the GPU and runs the collector
            self._restore_depth()

    def take(self, schedule: Schedule, step: Step, seed: int | None) -> Any:
        """Return a step's batch, whose copies are queued."""
        if self.depth < self._wanted or self._most_staging < self._wanted + 2:
            self._count_cramped_step()
        queue = self._sent or self._gathering
        expected = queue[0][0] if queue else self._planned
        try:
            if seed != self._seed or step != expected or self._fields.have_moved():
                self.drain()
                self._fields.hold()
                self._seed, self._planned = seed, step
            self._send_ready()
            self._start_more(schedule)
            if not self._sent:
                self._gathering[0][2].wait()
                self._send_ready()
            if not self._checked:
                self._fields.storage.check_files()
                self._checked = len(self._sent)
        except BaseException:
            self.drain()
            raise
        self._checked -= 1
        uploads = self._sent.popleft()[1]
        if uploads[0].lost:
            uploads.clear()  # so that reading it again needs no more memory
            self.drain()
            return self.take(schedule, step, seed)
        if not (self._sent or self._gathering or self._planned):
            self._fields.release()
        return self._fields.batch_of([self._output.deliver(upload) for upload in uploads])

    def drain(self) -> None:
        """Drop whatever was read ahead."""
        self._planned, self._checked = None, 0
        self._sent.clear()
        while self._gathering:
            _, staging, gathering = self._gathering.pop()
            gathering.cancel()
            self._idle.appendleft(staging)
        self._fields.release()

    def close(self) -> None:
        """Let go of everything now, whatever a traceback may still refer to."""
        self.drain()
        self._idle.clear()
        self._stream.close()
        self._fields.close()

    def _take_staging(self) -> _Staging | None:
        count = len(self._idle) + len(self._gathering)
        if count < self._most_staging:
            try:
                return _Staging(self._fields.columns, self._rows, self._output.device)
            except MemoryError:
                if not count:
                    raise
                self._most_staging = count
        if not self._idle:
            return None
        if not self._idle[0].copied.query():
            if self._gathering or self._sent:
                return None
            self._idle[0].copied.synchronize()
        return self._idle.popleft()

    def _start_more(self, schedule: Schedule) -> None:
        while (step := self._planned) and len(self._sent) + len(self._gathering) <= self.depth:
            staging = self._take_staging()
            if staging is None:
                return
            gathering = Gathering(
                self._fields.storage, staging.targets, self._seed, step.epoch, step.first, step.size
            )
            self._gathering.append((step, staging, gathering))
            self._planned = schedule.after(step)

    def _send_ready(self) -> None:
        # One more batch may be ready, but sending it would make the peak depend on timing.
        room = max(self.depth, 1)
        while len(self._sent) < room and self._gathering and self._gathering[0][2].ready:
            step, staging, _ = self._gathering[0]
            rows = [
                each if step.size == self._rows else each[: step.size] for each in staging.targets
            ]
            try:
                uploads = [
                    self._output.upload(DeviceBuffer.from_host_async, each, self._stream)
                    for each in rows
                ]
            except MemoryError:
                if self._sent:  # there may be room once the batches before it are done with
                    self.depth = len(self._sent) - 1
                    return
                raise
            finally:
                staging.copied.record(self._stream)
            self._gathering.popleft()
            self._idle.append(staging)
            self._sent.append((step, uploads))
