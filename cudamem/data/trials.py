"""Finding out, while a loader runs, whether it is faster to write its batches past the cache.

Either way can be far faster than the other, depending on the processor and on what else the host
is doing. So the way that is behind is tried now and then, ever more rarely.
"""

from time import perf_counter

_TRIAL_CYCLES = 4  # the first two still show the way before, and what that left in the cache
_MOST_CYCLES = 256  # between trials
_CLEARLY_FASTER = 0.95  # of the time


class Trials:
    """Chooses for each transfer, and times each cycle through a ring of `buffers`."""

    def __init__(self, buffers: int) -> None:
        self._buffers = self._left = buffers
        self._past_cache = True  # outside trials
        self._interval = _TRIAL_CYCLES  # between trials
        self._cycle_started = perf_counter()
        self._seconds: list[float] = []  # of each cycle since the last trial

    def choose(self) -> bool:
        """Return whether the next transfer is to be written past the cache."""
        if self._left <= 0:
            self._end_cycle()
        self._left -= 1
        on_trial = len(self._seconds) >= self._interval
        return self._past_cache != on_trial

    def _end_cycle(self) -> None:
        seconds, now = self._seconds, perf_counter()
        seconds.append(now - self._cycle_started)
        self._left, self._cycle_started = self._buffers, now
        if len(seconds) >= self._interval + _TRIAL_CYCLES:
            # The better of two cycles, since the program may have paused in one.
            if min(seconds[-2:]) < _CLEARLY_FASTER * min(seconds[:-_TRIAL_CYCLES][-2:]):
                self._past_cache, self._interval = not self._past_cache, _TRIAL_CYCLES
            else:
                self._interval = min(4 * self._interval, _MOST_CYCLES)
            seconds.clear()
