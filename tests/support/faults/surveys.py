"""Running every scenario once, under some lasting hardship. Each function needs a fresh process."""

import ast
import contextlib
import ctypes
import inspect
import re
import warnings
from enum import Enum

import cudamem as cm
from support.faults import basics, kit, services
from support.faults.kit import SCENARIOS, SMALL, Kit, same
from support.faults.sweep import OUT_OF_MEMORY, in_a_child, play, settle, work_once

# The simulator needs one of its own for an interprocess event.
NO_THREAD = "can't start new thread|recording an event .*OPERATING_SYSTEM"


def refusals(hardship):
    """Return the error, as text, of each scenario that has one inside `hardship()`."""
    found = {}
    for name, scenario in SCENARIOS.items():
        try:
            error = play(scenario, Kit(), hardship())[1]
        except RuntimeError as raised:
            error = repr(raised)
        if error is not None:
            found[name] = error
        settle()
    return found


def expect(found, allowed, text):
    assert set(found) <= set(allowed), {name: found[name] for name in set(found) - set(allowed)}
    assert all(re.search(text, error) for error in found.values()), found


def on_an_old_driver(*needing_more):
    expect(refusals(contextlib.nullcontext), needing_more, "NotSupportedError")


@contextlib.contextmanager
def no_threads():
    """Give new threads a stack larger than the address space, so that none can start."""
    libc = ctypes.CDLL(None)
    former, huge = (ctypes.create_string_buffer(256) for _ in range(2))
    assert libc.pthread_getattr_default_np(former) == libc.pthread_attr_init(huge) == 0
    assert libc.pthread_attr_setstacksize(huge, ctypes.c_size_t(2**62)) == 0
    assert libc.pthread_setattr_default_np(huge) == 0
    try:
        yield
    finally:
        libc.pthread_setattr_default_np(former)


def without_threads(*needing_one):
    found = refusals(no_threads)
    expect(found, needing_one, NO_THREAD)
    assert "prefetching" in found, "threads could start after all"
    for name in found:
        work_once(SCENARIOS[name])
    # The others' threads stay, and must get by without further ones.
    expect(refusals(no_threads), ["exporting", "holding", "prefetching"], NO_THREAD)


@contextlib.contextmanager
def pinning_refused():
    with (
        cm.testing.fail("cuMemHostRegister", error=OUT_OF_MEMORY, count=None),
        cm.testing.fail("cuMemHostAlloc", error=OUT_OF_MEMORY, count=None),
    ):
        yield


@contextlib.contextmanager
def pinned_pool_full():
    pool = cm.pinned_pool()
    limit, pool.max_size = pool.max_size, 0
    try:
        yield
    finally:
        pool.max_size = limit


def without_pinned_memory(hardship, *needing_some):
    found = refusals(globals()[hardship])
    expect(found, needing_some, "OutOfMemoryError")
    assert "pinned_buffers" in found
    for name in found:
        work_once(SCENARIOS[name])


def first_use():
    buf = cm.DeviceBuffer.from_host(SMALL, stream=cm.Stream())
    same(buf, SMALL)


def failing_first_use(fault, options):
    assert cm.driver_version()
    with warnings.catch_warnings(), cm.testing.fail(*fault, **options) as failed:
        warnings.simplefilter("ignore", RuntimeWarning)
        with contextlib.suppress(cm.CudaError):
            first_use()
    first_use()
    assert settle()["contexts"] == 2
    assert failed.count, "past the end"


def sweep_first_use():
    """What happens once in a process needs a process for each fault."""
    for nth in range(1, 500):
        problem = in_a_child(failing_first_use, ("*", nth), {"count": None if nth % 2 else 1})
        if "past the end" in problem:
            break
        assert not problem, f"at call {nth}: {problem}"
    assert 20 < nth < 499


class _Spy(ast.NodeTransformer):
    def visit_Attribute(self, node):
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            arguments = [node.value, ast.Constant(node.attr)]
            return ast.Call(ast.Name("getattr", ast.Load()), arguments, [])
        return node


def public_names():
    """Yield each public function and class, and each class's own methods and properties."""
    for module in (cm, cm.data):
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isclass(thing) and not issubclass(thing, (Enum, BaseException, tuple)):
                for member in vars(thing):
                    if not member.startswith("_"):
                        yield name, member
            elif inspect.isroutine(thing):
                yield module.__name__, name


def require_coverage(*without_the_driver):
    used = set()

    def spy(thing, name, *default):
        kinds = (thing if inspect.isclass(thing) else type(thing)).__mro__
        used.update(
            (each.__name__, name) for each in ([thing] if inspect.ismodule(thing) else kinds)
        )
        return getattr(thing, name, *default)

    kit.getattr = spy
    for module in (basics, services):
        tree = ast.fix_missing_locations(_Spy().visit(ast.parse(inspect.getsource(module))))
        exec(compile(tree, module.__file__, "exec"), {"getattr": spy})
    assert refusals(contextlib.nullcontext) == {}
    missing = [
        f"{owner}.{name}"
        for owner, name in set(public_names()) - used
        if owner not in without_the_driver and f"{owner}.{name}" not in without_the_driver
    ]
    assert not missing, f"these are in no scenario: {sorted(missing)}"
