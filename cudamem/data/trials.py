"""Finding out, while a loader runs, whether it is faster to write its batches past the cache.

Either way can be far faster than the other, depending on the processor and on what else the host
is doing. So the way that is behind is tried now and then, ever more rarely.
"""

from time import perf_counter

_TRIAL_LAPS = 4  # the first two still show the way before, and what that left in the cache
_MOST_LAPS = 256  # between trials
_CLEARLY_FASTER = 0.95  # of the time


class Trials:
    """Chooses for each shipment. A `lap` is as many as go once around the staging buffers."""

    def __init__(self, lap: int) -> None:
        self._lap = self._left = lap
        self._leader = self._past_cache = True
        self._leading_laps = _TRIAL_LAPS
        self._lap_started = perf_counter()
        self._seconds: list[float] = []  # of each lap since the last trial

    def choose(self) -> bool:
        """Return whether the next shipment is to be written past the cache."""
        if self._left <= 0:
            self._end_lap()
        self._left -= 1
        return self._past_cache

    def _end_lap(self) -> None:
        seconds, now = self._seconds, perf_counter()
        seconds.append(now - self._lap_started)
        self._left, self._lap_started = self._lap, now
        if len(seconds) >= self._leading_laps + _TRIAL_LAPS:
            # The better of two laps, since the program may have paused in one.
            if min(seconds[-2:]) < _CLEARLY_FASTER * min(seconds[:-_TRIAL_LAPS][-2:]):
                self._leader, self._leading_laps = not self._leader, _TRIAL_LAPS
            else:
                self._leading_laps = min(4 * self._leading_laps, _MOST_LAPS)
            seconds.clear()
        on_trial = len(seconds) >= self._leading_laps
        self._past_cache = self._leader != on_trial
