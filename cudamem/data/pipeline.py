"""Keeping batches on their way: gathered into a ring of pinned buffers, then sent to the device.

Only the consumer's own calls talk to the driver. Between them the helper threads gather, and the
stream copies. Nothing is read past an epoch's end, since the sources may change between loops.
"""

from collections import deque
from typing import Any

from cudamem.buffers.device import DeviceBuffer
from cudamem.buffers.pinned import PinnedHostBuffer
from cudamem.data.gathering import Gathering
from cudamem.data.reading import Reading
from cudamem.data.sampling import Schedule, Step
from cudamem.data.trials import Trials
from cudamem.io.outputs import Output, Upload
from cudamem.runtime.device import Device
from cudamem.runtime.event import Event
from cudamem.runtime.stream import Stream

_AHEAD_BYTES = 128 << 20
_TRANSFER_BYTES = 12 << 20  # from here on, a copy takes far longer than the calls around it
_FEWEST_TRANSFERS = 4  # ahead, so that some are gathered while others are copied
_FIRST_BACKOFF = 64  # steps after a shortage of memory, until the full depth is tried again


class _Staging:
    """Pinned room for one transfer, and the event after its last copy."""

    def __init__(self, nbytes: int, device: Device) -> None:
        self.memory, self.nbytes = PinnedHostBuffer(nbytes), nbytes
        self.copied = Event(device)


class _Transfer:
    """Consecutive steps that are gathered and sent together."""

    def __init__(self, steps: list[Step], gathering: Gathering, staging: _Staging) -> None:
        self.steps, self.gathering, self.staging = steps, gathering, staging
        self.uploads: list[Upload] = []
        self.taken = 0


class Pipeline:
    """Reads up to `batches` ahead of the one asked for; None chooses by the batch's size.

    A library that allocates its own arrays gets copies of ours, so one buffer and one copy can
    serve all the arrays of several small batches. Otherwise a transfer is one batch, and each of
    its arrays is a buffer. `depth` counts transfers.
    """

    def __init__(self, reading: Reading, batches: int | None, output: Output) -> None:
        self._reading, self._output = reading, output
        self._stream = Stream(output.device)
        nbytes = max(reading.room_for(1), 1)
        batches = min(max(_AHEAD_BYTES // nbytes, 2), 16) if batches is None else batches
        together = min(_TRANSFER_BYTES // nbytes, batches // _FEWEST_TRANSFERS)
        self._together = max(together, 1) if output.allocates else 1
        self._wanted = batches // self._together
        self._staging_bytes = reading.room_for(self._together)
        self._backoff = _FIRST_BACKOFF
        self._restore_depth()
        self._trials = Trials(self._most_staging)
        self._seed: int | None = None
        self._planned: Step | None = None
        self._checked = 0  # of the transfers sent, those whose files are known not to have changed
        self._idle: deque[_Staging] = deque()  # oldest copy first
        self._gathering: deque[_Transfer] = deque()
        self._sent: deque[_Transfer] = deque()

    def _restore_depth(self) -> None:
        self.depth, self._reduced_for = self._wanted, 0
        # Two more than are ahead, so that the link is kept busy while those are gathered.
        self._most_staging = self.depth + 2

    def _count_reduced_step(self) -> None:
        self._reduced_for += 1
        if self._reduced_for > self._backoff:
            self._backoff *= 2  # a try that fails waits for the GPU and runs the collector
            self._restore_depth()

    def take(self, schedule: Schedule, step: Step, seed: int) -> Any:
        """Return a step's batch, whose copies are queued."""
        if self.depth < self._wanted or self._most_staging < self._wanted + 2:
            self._count_reduced_step()
        queue = self._sent or self._gathering
        expected = queue[0].steps[queue[0].taken] if queue else self._planned
        try:
            if seed != self._seed or step != expected or self._reading.has_moved():
                self.drain()
                self._reading.begin(seed, step.epoch)
                self._seed, self._planned = seed, step
            self._send_ready()
            self._start_more(schedule)
            if not self._sent:
                self._gathering[0].gathering.wait()
                self._send_ready()
            if not self._checked:
                self._reading.storage.check_files()
                self._checked = len(self._sent)
        except BaseException:
            self.drain()
            raise
        transfer = self._sent[0]
        if transfer.uploads[0].lost:
            transfer.uploads.clear()  # so that reading it again needs no more memory
            self.drain()
            return self.take(schedule, step, seed)
        transfer.taken += 1
        if transfer.taken == len(transfer.steps):
            self._sent.popleft()
            self._checked -= 1
            if not (self._sent or self._gathering or self._planned):
                self._reading.end()
        return self._deliver(transfer, transfer.taken - 1)

    def _deliver(self, transfer: _Transfer, number: int) -> Any:
        output, gathering = self._output, transfer.gathering
        if output.allocates:
            arrays = output.copies(transfer.uploads[0].buf, gathering.layouts[number])
        else:
            arrays = [output.deliver(upload) for upload in transfer.uploads]
        return self._reading.batch_of(arrays, gathering.values(number))

    def drain(self) -> None:
        """Drop whatever was read ahead."""
        self._planned, self._checked = None, 0
        self._sent.clear()
        while self._gathering:
            transfer = self._gathering.pop()
            transfer.gathering.cancel()
            self._idle.appendleft(transfer.staging)
        self._reading.end()

    def close(self) -> None:
        """Let go of everything now, whatever a traceback may still refer to."""
        self.drain()
        self._idle.clear()
        self._stream.close()
        self._reading.close()

    def _take_staging(self) -> _Staging | None:
        count = len(self._idle) + len(self._gathering)
        if count < self._most_staging:
            try:
                return _Staging(self._staging_bytes, self._output.device)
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
            steps: list[Step] = []
            while step and len(steps) < self._together:
                steps.append(step)
                step = schedule.after(step)
            gathering = self._reading.gathering([(each.first, each.size) for each in steps])
            if gathering.nbytes > staging.nbytes:  # as padded batches may be
                del staging
                staging = _Staging(gathering.nbytes, self._output.device)
            gathering.start(staging.memory, past_cache=self._trials.choose())
            self._gathering.append(_Transfer(steps, gathering, staging))
            self._planned = step

    def _send_ready(self) -> None:
        # One more may be ready, but sending it would make the peak depend on timing.
        output, room = self._output, self.depth or 1
        while len(self._sent) < room and self._gathering and self._gathering[0].gathering.ready:
            transfer = self._gathering[0]
            whole = transfer.gathering.finish()
            pieces = [whole] if output.allocates else transfer.gathering.arrays()
            try:
                transfer.uploads = output.upload(DeviceBuffer.from_host_async, pieces, self._stream)
            except MemoryError:
                if self._sent:  # there may be room once the batches before it are done with
                    self.depth = len(self._sent) - 1
                    return
                raise
            finally:
                transfer.staging.copied.record(self._stream)
            # In this order: after a Ctrl-C between the two, `drain` must not make it idle again.
            self._sent.append(self._gathering.popleft())
            self._idle.append(transfer.staging)
