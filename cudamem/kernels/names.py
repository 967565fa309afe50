"""What a C++ kernel's symbol says: the name that it has in the source, and its parameters."""

import ctypes
import re
from collections.abc import Collection

_PART = re.compile(r"L?([1-9]\d{0,4})")  # L marks a static function
_INNERMOST = re.compile(r"<[^<>()]*>|\([^<>()]*\)(?!$)")
_INTEGER = re.compile(r".*\*( ?\w+)*|((un)?signed |long )*(bool|char|short|int|long)")


def source_name(symbol: str) -> str:
    """Return a symbol's qualified name, without its template arguments and parameters."""
    if not symbol.startswith("_Z"):
        return symbol
    nested = symbol.startswith("_ZN")
    position = 3 if nested else 2
    parts: list[str] = []
    while (nested or not parts) and (match := _PART.match(symbol, position)):
        position = match.end() + int(match[1])
        parts.append(symbol[match.end() : position])
    unnamed = ("_GLOBAL__N", "_INTERNAL")
    return "::".join(part for part in parts if not part.startswith(unnamed)) or symbol


def _demangled(symbol: str) -> str:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    text = demangle(symbol.encode(), None, None, None)
    try:
        return ctypes.string_at(text).decode() if text else ""
    finally:
        # The process's own free, since a preloaded allocator such as jemalloc replaces libc's.
        ctypes.CDLL(None).free(ctypes.c_void_p(text))


def parameter_kinds(symbol: str, count: int) -> list[str]:
    """Return "integer", "float" or "untyped" for each of a kernel's `count` parameters."""
    signature = _demangled(symbol) if symbol.startswith("_Z") else ""
    while _INNERMOST.search(signature):  # their commas do not separate parameters
        signature = _INNERMOST.sub("", signature)
    types = signature.partition("(")[2].removesuffix(")").split(", ")
    if len(types) != count:
        return ["untyped"] * count
    return [
        "float" if name in ("float", "double") else
        "integer" if _INTEGER.fullmatch(name) else "untyped"
        for name in types
    ]  # fmt: skip


def find_symbol(name: str, symbols: Collection[str]) -> str:
    """Return the one symbol that `name` stands for; `name` itself if there is none."""
    if name in symbols:
        return name
    found = [symbol for symbol in symbols if source_name(symbol) == name]
    if len(found) > 1:
        raise ValueError(
            f"{name!r} could be any of {', '.join(found)}; ask for one of these, or list "
            "the instance that you mean in from_source(..., names=[...])"
        )
    return found[0] if found else name


def advice(symbols: Collection[str]) -> str:
    """Say what to do about a kernel that was not found."""
    names = sorted({source_name(symbol) for symbol in symbols})
    if not names:
        return 'declare it extern "C" __global__, or pass its mangled name'
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return f"it has {listed}"
