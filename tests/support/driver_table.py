"""Standing in for a function in cudamem's table of the simulated driver's functions."""

import contextlib
import ctypes

from cudamem.driver import loader

MOMENT = 0.05  # seconds in which another thread would get through, if nothing held it up


def _table():
    signature = (ctypes.c_void_p, ctypes.py_object)
    name_of = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_GetName", ctypes.pythonapi))
    open_up = ctypes.PYFUNCTYPE(*signature, ctypes.c_void_p)
    capsule = loader.__pyx_capi__["cu"]
    start = open_up(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule))
    return ctypes.cast(start, ctypes.POINTER(ctypes.c_void_p))


def _find(symbol):
    table = _table()
    real = ctypes.cast(ctypes.CDLL(loader.library_path())[symbol], ctypes.c_void_p).value
    return table, next(index for index in range(1000) if table[index] == real), real


def block_for_good(symbol):
    """Have such calls never return, and leave the GIL as the caller has it."""
    table, slot, _ = _find(symbol)
    table[slot] = ctypes.cast(ctypes.CDLL(None).pause, ctypes.c_void_p).value


@contextlib.contextmanager
def replaced(symbol, parameters, function):
    """`function` is given the real one and the arguments, and returns the status."""
    (table, slot, real), prototype = _find(symbol), ctypes.CFUNCTYPE(ctypes.c_int, *parameters)
    stand_in = prototype(lambda *given: function(prototype(real), *given))
    table[slot] = ctypes.cast(stand_in, ctypes.c_void_p).value
    try:
        yield
    finally:
        table[slot] = real


@contextlib.contextmanager
def during(symbol, arity, action, *, after=False):
    """Run `action` where another thread could: just before the next such call, or just after."""
    actions, errors = [action], []

    def act(taken):
        try:
            for each in taken:
                each()
        except BaseException as error:
            errors.append(error)

    def stand_in(real, *given):
        taken, actions[:] = actions[:], []
        act(() if after else taken)
        status = real(*given)
        act(taken if after else ())
        return status

    with replaced(symbol, [ctypes.c_uint64] * arity, stand_in):
        yield
    assert (actions, errors) == ([], [])
