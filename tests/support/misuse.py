"""Makes every public call wrongly, in a process of its own, and prints what it finds.

CUDAMEM_TEST_SHARE=1 tries every single mistake rather than a sample, and CUDAMEM_TEST_SEED takes
another sample.
"""

import collections
import contextlib
import ctypes
import dataclasses
import faulthandler
import os
import pickle
import random
import signal
import sys
import threading
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import cudamem as cm
from support import run_python
from support.api_calls import (
    SPECIMENS,
    Fixed,
    N,
    World,
    complaint,
    follow_up,
    holdings,
    public_calls,
)
from support.buffers import Foreign

RAW = {"stream", "event_or_stream", "handle", "ptr", "dst", "src", "obj"}
DESTRUCTIVE = {"Device.reset", "crash"}
SIMULATOR = {"CUDAMEM_DRIVER": "sim", "CUDAMEM_SIM_DEVICES": "2", "CUDAMEM_SIM_MEMORY": "1GiB"}


class Deliberate(Exception):
    pass


def _raise():
    raise Deliberate


def trap(method, action, answer):
    """An object whose one special method runs `action`, and then answers properly."""

    def run(self, *args, **options):
        action()
        return answer(*args, **options)

    members = {method: property(run) if method in ("dtype", "__cuda_array_interface__") else run}
    if method == "__dlpack__":
        members["__dlpack_device__"] = lambda self: (2, 0)
    return type("Trap", (), members)()


def _traps(act):
    """Each is made from a World and the good value. `act` gives the action for the World."""

    def doomed(w, base, *content):
        return type("Doomed", (base,), {"__del__": lambda self: w.close_all()})(*content)

    answers = {
        "__index__": lambda w, good: lambda: good if type(good) is int else 0,
        "__bool__": lambda w, good: lambda: True,
        "__call__": lambda w, good: lambda *_: 0,
        "__iter__": lambda w, good: lambda: iter([np.zeros(4)]),
        "__array__": lambda w, good: lambda *_, **__: np.zeros(N, "u1"),
        "__fspath__": lambda w, good: lambda: good if str(good).count(".") == 1 else "x",
        "dtype": lambda w, good: lambda: np.dtype("u1"),
        "__cuda_stream__": lambda w, good: lambda: doomed(w, tuple, (0, w.fixed.stream.handle)),
        "__dlpack__": lambda w, good: w.fixed.memory[:N].__dlpack__,
        "__cuda_array_interface__": lambda w, good: (
            lambda: Foreign.over(w.fixed.memory[:N]).__cuda_array_interface__
        ),
    }
    made = {
        name: lambda w, good, name=name: trap(name, act(w), answers[name](w, good))
        for name in answers
    }
    return made | {"__del__": lambda w, good: doomed(w, object)}


def _closed(made):
    made.close()
    return made


def _can_be_blank(cls):
    return cls is not cm.LaunchConfig and not dataclasses.is_dataclass(cls)


def _blank(cls):
    return cls.__new__(cls)


def bad_values():
    """By name, each as a function of a World and the good value that it replaces."""
    plain = [None, True, -1, 0, 3, 2**31, 2**32 + 1, 2**62, 2**63, 2**64, -(2**63) - 1, 10**30]
    plain += [1.5, float("nan"), float("inf"), 1j, "", "x", "a\0b", "\ud800", "9" * 5000, "1EiB"]
    plain += [b"", b"x" * N, (), (None,), (-1, -1), (0, 2**62), (2**40, 2**40), (1,) * 70]
    plain += [[], [[1], 2], {}, {"x": None}, {1: 2}, ..., int, slice(None, None, 2), slice("a")]
    plain += [np.dtype(object), np.dtype("S0"), np.dtype("3f4"), np.dtype(">f4"), np.dtype([])]
    plain += [np.float32(2), np.uint64(2**63), np.array(1), np.array([]), np.array([None] * N)]
    plain += [np.zeros((N, 2), "u1")[::-1, 0], np.broadcast_to(np.uint8(0), N), cm.Access.READ]
    plain += [cm.Location("nowhere"), cm.Location("device", None), cm.Location([], 2**70)]
    plain += [Foreign(0, (N,)), Foreign("x", None), Foreign(2**64, (-1,)), ctypes.c_int(1)]
    values = {ascii(value)[:40]: lambda w, good, value=value: value for value in plain}
    values["a list of the good one"] = lambda w, good: [good, good]
    values["a dict of the good one"] = lambda w, good: {"x": good}
    for name, make in {
        "stream": cm.Stream,
        "event": cm.Event,
        "pool": cm.MemPool,
        "buffer": lambda device: cm.DeviceBuffer(N, device=device),
        "device": cm.Device,
    }.items():
        values[f"another device's {name}"] = lambda w, good, make=make: make(1)
    for cls in {call.owner for call in public_calls() if call.owner}:
        if (name := cls.__name__) in SPECIMENS:
            make = SPECIMENS[name][0]
            values[f"a {name}"] = lambda w, good, make=make: make(w)
            if _can_be_blank(cls):
                values[f"a blank {name}"] = lambda w, good, cls=cls: _blank(cls)
            if hasattr(cls, "close"):
                values[f"a closed {name}"] = lambda w, good, make=make: _closed(
                    make(World(w.fixed))
                )
    for verb, act in {"raises": lambda w: _raise, "closes": lambda w: w.close_all}.items():
        values |= {f"one whose {name} {verb}": make for name, make in _traps(act).items()}
    return dict(sorted(values.items()))


def _is_fair(call, name, value):
    """Whether cudamem could tell that `value` is wrong, and the machine can bear it if not."""
    number = int(value) if isinstance(value, int | np.integer) else -1
    if name == "fd":
        return not 0 <= number < 2**31 and not hasattr(value, "__index__")
    if call.name == "__array__" and isinstance(value, str):
        return False  # NumPy has made a dtype of it by then
    if name == "shape" and call.owner is cm.ManagedBuffer:
        return not 2**31 <= number < 2**40
    return not (name in RAW and 4096 <= number < 2**64)


def _subclasses(cls):
    """One that adds nothing, and ones with ideas of their own."""

    def new(kind, *args, **options):
        return cls.__new__(kind) if args or options else "something else"

    for members in ({}, {"__new__": new}, {"__del__": lambda self: getattr(self, "close", int)()}):
        with contextlib.suppress(TypeError):  # it is final
            yield type(cls.__name__, (cls,), members)


class Trial:
    def __init__(self, seed, share):
        self.random, self.share = random.Random(seed), share
        self.doing = os.open("../doing", os.O_WRONLY | os.O_CREAT)
        self.label, self.found, self.worked = "", set(), collections.Counter()
        sys.unraisablehook = threading.excepthook = self.escaped
        warnings.showwarning = self.warned
        self.fixed = Fixed()
        self.fixed.restore()

    def report(self, problem):
        if (key := (self.label.partition(" ")[0], problem)) not in self.found:
            self.found.add(key)
            print(ascii(f"{self.label}: {problem}"), flush=True)

    def escaped(self, event):
        self.report(f"unraisable {event.exc_value!r}")

    def warned(self, message, category, filename, *_):
        if not issubclass(category, DeprecationWarning):  # NumPy's, about odd values
            self.report(f"{category.__name__}: {message}")

    def announce(self, label):
        self.label = label
        os.pwrite(self.doing, ascii(label).encode().ljust(300), 0)
        faulthandler.dump_traceback_later(120, exit=True)

    def attempt(self, call, receiver, arguments):
        try:
            follow_up(call, call.make(receiver, arguments), self.fixed)
            self.worked[str(call), id(call.variant)] += 1
        except Deliberate:
            pass
        except Exception as error:
            if problem := complaint(error):
                self.report(problem)

    def run(self, call, make, note, *, spoil=None, everything=None, setting=None):
        """Make a call on what `make` gives, with `spoil` in place of some good arguments.

        A `setting` is given the World, the receiver, and the function that makes the call.
        """
        self.announce(f"{call} ({call.role}) {note}")
        world, spoil = World(self.fixed), spoil or {}
        receiver = make(world)
        if not isinstance(receiver, type):
            world.own(receiver)

        def wanted(name):
            return name in spoil or (
                self.random.random() < 0.5 if everything is None else everything
            )

        arguments = call.good_arguments(world, wanted)
        for each in call.parameters:
            if each.name in spoil:
                many, value = each.kind is each.VAR_POSITIONAL, arguments[each.name]
                values = list(value) if many else [value]
                place = self.random.randrange(len(values))
                holder, key = self.somewhere_in(values, place)
                bad = spoil[each.name](world, holder[key])
                if _is_fair(call, each.name, bad):
                    holder[key] = bad
                arguments[each.name] = values if many else values[0]
        attempt = partial(self.attempt, call, receiver, arguments)
        setting(world, receiver, attempt) if setting else attempt()
        try:
            repr(receiver)
        except Exception as error:
            self.report(f"then repr raises {error!r}")
        if setting is not _after_a_reset:
            self.clear_up(world)

    def somewhere_in(self, holder, key):
        """Return the place of a value, or often that of one of the values nested in it."""
        while type(inner := holder[key]) in (dict, list) and inner and self.random.random() < 0.7:
            keys = list(inner) if type(inner) is dict else range(len(inner))
            holder, key = inner, self.random.choice(keys)
        return holder, key

    @contextlib.contextmanager
    def watching_for_leaks(self, calls):
        """Begins with the good calls, which also start whatever is started once."""
        for call in calls:
            for make in call.receivers:
                for everything in (False, True):
                    self.run(call, make, "as it should be", everything=everything)
        cm.save_async("saved", cm.DeviceBuffer.zeros(1, device=1)).result()  # it keeps a stream
        before = holdings(self.fixed)
        yield
        self.announce("afterwards")
        after = holdings(self.fixed)
        for kind in before:
            spare = 50 + 500 * self.share if kind == "events" else 0  # streams keep some for reuse
            if abs(after[kind] - before[kind]) > spare:
                self.report(f"{kind} went from {before[kind]} to {after[kind]}")

    def clear_up(self, world):
        world.end()
        self.fixed.restore()
        for race in cm.testing.races():
            self.report(race)

    def chosen(self):
        return self.random.random() < self.share


def harmless_calls():
    return [call for call in public_calls() if str(call) not in DESTRUCTIVE]


def spoil_arguments(trial, calls, bad):
    # Without good calls that work, the bad ones would stop at the first check.
    idle = [c for c in calls if c.receivers and not trial.worked[str(c), id(c.variant)]]
    if len(set(map(str, idle))) > len(calls) // 8 or any(call.variant for call in idle):
        trial.report(f"these never work: {sorted(f'{c} {list(c.variant)}' for c in idle)}")
    for call in calls:
        names = list(call.variant) or [each.name for each in call.parameters]
        # A call that refuses good arguments, as a second `__init__` does, has one way to go.
        for name in names if call.is_possible and call.name != "__init__" else ():
            for kind in filter(lambda _: trial.chosen(), bad):
                kinds = {name: kind}
                if trial.random.random() < 0.15:
                    kinds.setdefault(trial.random.choice(names), trial.random.choice([*bad]))
                spoil = {name: bad[kind] for name, kind in kinds.items()}
                trial.run(call, trial.random.choice(call.receivers), kinds, spoil=spoil)


def arguments(trial):
    calls, bad = harmless_calls(), bad_values()
    with trial.watching_for_leaks(calls):
        spoil_arguments(trial, calls, bad)


def receivers(trial):
    calls = harmless_calls()
    with trial.watching_for_leaks(calls):
        for call in calls:
            if call.role in ("function", "constructor"):
                for number, kind in enumerate(_subclasses(call.owner) if call.owner else ()):
                    trial.run(call, lambda w, kind=kind: kind, f"of subclass {number}")
                continue
            for make in call.receivers if hasattr(call.owner, "close") else ():
                trial.run(call, make, "when closed", setting=_once_closed)
                trial.run(call, make, "when all else is closed", setting=_once_the_rest_is_closed)
            if call.receivers and _can_be_blank(call.owner):
                trial.run(call, lambda w, call=call: _blank(call.owner), "when blank")
                trial.run(call, lambda w, call=call: _half_made(call.owner), "when half made")
        for name, makes in SPECIMENS.items():
            trial.announce(f"pickling a {name}")
            with contextlib.suppress(TypeError):
                repr(pickle.loads(pickle.dumps(makes[0](World(trial.fixed)))))


def _once_closed(world, receiver, attempt):
    receiver.close()
    attempt()


def _once_the_rest_is_closed(world, receiver, attempt):
    world.made = [other for other in world.made if other is not receiver]
    world.close_all()
    attempt()


def _after_a_reset(world, receiver, attempt):
    cm.Device(0).reset()
    attempt()


def _in_a_capture(world, receiver, attempt):
    with cm.Graph.capture(world.stream) as graph:  # which raises if the call ruins it
        attempt()
    graph.launch()


def _in_a_host_function(world, receiver, attempt):
    world.stream.launch_host_function(attempt).result()


def _while_the_pool_sleeps(world, receiver, attempt):
    world.fixed.pools[0].sleep(keep=False)
    attempt()
    world.fixed.pools[0].wake()


def _in_a_forked_child(world, receiver, attempt):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        attempt()
        world.close_all()
        os._exit(0)
    if status := os.waitpid(child, 0)[1]:
        raise ChildProcessError(f"the child ended with status {status}")


def _half_made(cls):
    made = _blank(cls)
    with contextlib.suppress(TypeError, ValueError):
        made.__init__(*[1][: cls.__name__.endswith("Buffer")], device="nowhere")
    return made


def call_at_bad_moments(trial, calls):
    moments = _in_a_capture, _in_a_host_function, _while_the_pool_sleeps, _in_a_forked_child
    for call in calls:
        for setting in moments if trial.chosen() else moments[:-1]:  # forking is slow
            for make in filter(lambda _: trial.chosen(), call.receivers):
                try:
                    trial.run(call, make, setting.__name__, setting=setting)
                except (cm.CudaError, ChildProcessError) as error:
                    trial.report(f"then {error}")


def settings(trial):
    """Good calls at bad moments."""
    calls = [call for call in harmless_calls() if call.is_possible]
    with trial.watching_for_leaks(calls):
        call_at_bad_moments(trial, calls)


def resets(trial, calls=None):
    """Every call, with a receiver and arguments that were made before a reset."""
    for call in calls or public_calls():
        raw = call.name in ("borrow", "adopt")  # nothing tells that a handle is stale
        for make in () if raw else filter(lambda _: trial.chosen(), call.receivers):
            trial.run(call, make, "after a reset", setting=_after_a_reset)
            os.close(trial.fixed.fd)
            if str(call) == "crash":
                cm.Device(0).reset()
            trial.fixed = Fixed()
            trial.fixed.restore()
    trial.announce("afterwards")
    for race in cm.testing.races():
        trial.report(race)


def sample(share):
    """Return the seed and the share of mistakes to try, which the environment may override."""
    return os.environ.get("CUDAMEM_TEST_SEED", 0), os.environ.get("CUDAMEM_TEST_SHARE", share)


def last_call(folder):
    return (folder / "doing").read_text().strip() if (folder / "doing").exists() else "setup"


def findings(module, part, share, folder):
    """Run a part in a new process, and return what it found, or the call that it died in."""
    done = run_python("-m", module, part, *sample(share), folder, timeout=None, **SIMULATOR)
    if done.returncode or done.stderr:
        return f"{done.stdout}status {done.returncode} in {last_call(folder)}\n{done.stderr}"
    return done.stdout


def run_part(part, seed, share, folder):
    Path(folder, "work").mkdir()  # so that even a path's parent is ours
    os.chdir(Path(folder, "work"))
    part(Trial(int(seed), float(share)))
    faulthandler.cancel_dump_traceback_later()


def main(*parts):
    faulthandler.enable()
    part, *rest = sys.argv[1:]
    run_part({each.__name__: each for each in parts}[part], *rest)


if __name__ == "__main__":
    main(arguments, receivers, settings, resets)
