"""Ctrl-C, wherever it lands in `prefetch`, loses no batch and hangs nothing."""

import pytest
from support import run_script

# Only an interrupt that lands in the user's own frame could drop a batch that has been returned.
STORM = """
import os, random, signal, sys

def interrupt(number, frame):
    if interrupts < 300:
        signal.setitimer(signal.ITIMER_REAL, pauses.uniform(1e-5, 4e-4))
    if armed and frame.f_code.co_filename != "<string>" and frame.f_code.co_name != "__del__":
        raise KeyboardInterrupt

def numbers():
    return [{"x": np.array([n]), "y": [np.array([n])]} for n in range(150)]

pauses, armed, interrupts = random.Random(0), False, 0
sys.unraisablehook = lambda _: None  # an interrupt in a finaliser
signal.signal(signal.SIGALRM, interrupt)
signal.setitimer(signal.ITIMER_REAL, 1e-4)
while interrupts < 300:
    batches, got = %s, []
    while True:
        try:
            armed = True
            for batch in batches:
                got.append(batch)
            armed = False
            break
        except KeyboardInterrupt:
            armed = False
            interrupts += 1
            if len(got) == 150:
                break
    assert [(b["x"].to_host()[0], b["y"][0].to_host()[0]) for b in got] == [
        (n, n) for n in range(150)
    ]
signal.setitimer(signal.ITIMER_REAL, 0)
"""


@pytest.mark.parametrize(
    "batches",
    [
        "cm.data.prefetch(iter(numbers()))",
        "cm.data.prefetch(iter(numbers()), depth=1)",
        "iter(cm.data.prefetch(numbers(), stream=cm.Stream()))",
    ],
)
def test_a_storm_of_interrupts(batches):
    run_script(STORM % batches)
