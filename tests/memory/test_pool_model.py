"""Random programs against a simple model of what each buffer holds."""

import contextlib
import functools
import itertools
import warnings
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import MIB

import cudamem as cm

WINDOW = 16
MAX_LIVE = 10
SIZES = st.sampled_from([48, 256, 5000, MIB, 2 * MIB, 2 * MIB + 256, 3 * MIB, 5 * MIB + 1, 8 * MIB])
PICK = st.integers(0, MAX_LIVE - 1)


@dataclass
class Entry:
    """A buffer, and the byte that its first, middle and last windows hold, if that is known."""

    buf: cm.DeviceBuffer
    value: int | None = None

    def windows(self):
        last = self.buf.nbytes - WINDOW
        return [self.buf[start : start + WINDOW] for start in (0, last // 2, last)]


class Program(RuleBasedStateMachine):
    """No precondition looks at `live`: Hypothesis needs the same choices whatever a failure hit."""

    def __init__(self, backing, streams):
        super().__init__()
        self.pool = cm.MemPool(backing=backing)
        self.pool._audit(always=True)
        self.streams, self.stream = streams, None
        self.live = []
        self.values = itertools.cycle(range(1, 256))

    def pick(self, index):
        """A list of one live entry, or of none."""
        return self.live[index % max(len(self.live), 1) :][:1]

    def overwrite(self, entry):
        entry.value, value = None, next(self.values)
        for window in entry.windows():
            window.memset(value, self.stream)
        entry.value = value

    @rule(sizes=st.lists(SIZES, min_size=1, max_size=4))
    def allocate(self, sizes):
        limit = self.pool.max_size
        for size in sizes[: MAX_LIVE - len(self.live)]:
            before = self.pool.stats()
            try:
                self.live.append(Entry(self.pool.allocate(size, self.stream)))
            except cm.OutOfMemoryError:
                # Each live block can tie up a slab, or part of a page at either end.
                assert limit is not None
                assert before.used_current + size + len(self.live) * 10 * MIB > limit - 2 * MIB
                return
            if limit is not None:
                assert self.pool.stats().reserved_current <= max(limit, before.reserved_current)
            self.overwrite(self.live[-1])

    @rule(index=PICK)
    def write(self, index):
        for entry in self.pick(index):
            self.overwrite(entry)

    @rule(index=PICK)
    def read(self, index):
        for entry in self.pick(index):
            for window in entry.windows() if entry.value is not None else ():
                assert window.to_host(stream=self.stream).tolist() == [entry.value] * WINDOW

    @rule(first=PICK, second=PICK)
    def copy(self, first, second):
        for source, target in zip(self.pick(first), self.pick(second), strict=True):
            if source is target:
                return
            for into, out_of in zip(target.windows(), source.windows(), strict=True):
                into.copy_from_async(out_of, self.stream)
            target.value = source.value

    @rule(index=PICK, exported=st.booleans())
    def free(self, index, exported):
        if not self.live:
            return
        entry = self.live.pop(index % len(self.live))
        if exported:
            assert entry.buf.__cuda_array_interface__["data"][0] == entry.buf.ptr

    @rule()
    def free_every_other(self):
        del self.live[::2]

    @rule(index=st.integers(0, 5))
    def switch_stream(self, index):
        self.stream = self.streams[index] if index < len(self.streams) else cm.Stream()

    @rule(keep=st.sampled_from([0, 5 * MIB, 16 * MIB]))
    def trim(self, keep):
        before = self.pool.stats().reserved_current
        self.pool.trim_to(keep)
        after = self.pool.stats().reserved_current
        assert after <= before
        if self.pool.max_size is None and self.pool.release_threshold is None:
            assert after >= min(keep, before)
        assert keep or self.live or after == 0

    @rule(
        option=st.sampled_from(["max_size", "release_threshold"]),
        size=st.sampled_from([None, None, 0, 10 * MIB, 16 * MIB, 32 * MIB]),
    )
    def limit(self, option, size):
        setattr(self.pool, option, size)

    @rule(keep=st.booleans(), drop=st.booleans())
    def sleep_and_wake(self, keep, drop):
        try:
            self.pool.sleep(keep)
        except cm.NotSupportedError:
            assert self.pool.backing == "slabs"
            return
        assert self.pool.stats().reserved_current == 0
        if drop:
            del self.live[:1]
        self.pool.wake()
        for entry in self.live if not keep else ():
            self.overwrite(entry)

    @precondition(lambda self: cm.testing.is_simulated())
    @rule(nth=st.integers(1, 25), error=st.sampled_from(["unknown", "out_of_memory"]), size=SIZES)
    def meet_a_failure(self, nth, error, size):
        with (
            warnings.catch_warnings(),
            cm.testing.fail("*", nth, error),
            contextlib.suppress(cm.CudaError),
        ):
            warnings.simplefilter("ignore", RuntimeWarning)
            del self.live[:1]
            self.live.append(Entry(self.pool.allocate(size, self.stream)))
            self.overwrite(self.live[-1])

    @invariant()
    def the_pool_agrees(self):
        self.pool._audit()
        stats = self.pool.stats()
        assert stats.allocations == len(self.live)
        assert stats.used_current == sum(entry.buf.nbytes for entry in self.live)
        assert stats.used_current <= stats.reserved_current <= stats.reserved_high
        spans = sorted((entry.buf.ptr, entry.buf.ptr + entry.buf.nbytes) for entry in self.live)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
        assert not cm.testing.is_simulated() or cm.testing.races() == []

    def teardown(self):
        with self.pool:
            for index in range(len(self.live)):
                self.read(index)
            self.live.clear()
            cm.Device().synchronize()
            self.pool.trim_to(0)
            assert (self.pool.stats().reserved_current, self.pool.stats().allocations) == (0, 0)


@pytest.mark.parametrize("backing", ["pages", "slabs"])
def test_random_programs_match_the_model(backing):
    theirs = cm.Stream()
    streams = [None, cm.Stream(), cm.Stream(blocking=True), theirs.handle, 2]
    examples = 40 if cm.testing.is_simulated() else 12
    run_state_machine_as_test(
        functools.partial(Program, backing, streams),
        settings=settings(max_examples=examples, stateful_step_count=50),
    )
