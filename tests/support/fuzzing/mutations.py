"""Ways to damage a file: blindly, or so that the outer layers still parse."""

import gzip
import io
import json
import pickle
import pickletools
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

Mutation = Callable[[Random, bytes], bytes]

NUMBERS = [0, 1, 2, 3, 7, 8, 64, 255, 2**16, 2**31 - 1, 2**31, 2**32, 2**40, 2**59, 2**62, 2**63]
NUMBERS += [2**63 - 1, 2**64 - 1, 2**64, 10**400, -1, -2, -8, -(2**31), -(2**40), -(2**63)]
VALUES = [None, True, False, 1.5, 8.0, float("nan"), float("inf"), [], [[]], [0], [1] * 70, {}]
VALUES += ["", ".", "..", "x", "a\0b", "\ud800", "x" * 5000, "9" * 5000, [2**40, 0], [0, 2**62]]
WORDS = [
    "O",
    "V0",
    "U0",
    "S3",
    "T",
    ">f4",
    "3f4",
    "u1,u1",
    "(2,",
    "01f4,",
    "M8[x]",
    "V2000000000",
    "bool",
]
WORDS += ["F4", "F64", "BF16", "bytes", "scalar", "gpu", "torch", "numpy", "tuple", "int", "float"]
_TOKEN = re.compile(rb"-?\d+(?:\.\d+)?|'[^'\n]*'|\"[^\"\n]*\"|\w+|\S")
_DEPTHS = 30, 150, 400, 3000, 200_000
_NESTINGS = (b"[", b"]"), (b'{"tuple":[', b"]}"), (b'{"dict":[["a",', b"]]}")


def _odd_value(chance: Random) -> Any:
    return chance.choice(chance.choice([NUMBERS, NUMBERS, VALUES, WORDS]))


def any_of(*mutations: Mutation) -> Mutation:
    return lambda chance, data: chance.choice(mutations)(chance, data)


def raw(chance: Random, data: bytes) -> bytes:
    """Flip, cut, insert, move or repeat some bytes."""
    start = chance.randrange(len(data) + 1)
    end = start + chance.choice([1, 1, 2, 4, 8, 64])
    before, part, after = data[:start], data[start:end], data[end:]
    match chance.randrange(8):
        case 0:
            return before
        case 1:
            return before + after
        case 2:
            return before + chance.randbytes(end - start) + part + after
        case 3:
            return before + part * (200_000 // (end - start)) + after
        case 4:
            return before + data[chance.randrange(len(data) + 1) :][: len(part)] + after
    return before + bytes(byte ^ 1 << chance.randrange(8) for byte in part) + after


def fields(chance: Random, data: bytes) -> bytes:
    """Change an integer that looks like a count or an offset, in one place or in all."""
    width = chance.choice([1, 2, 4, 4, 8, 8])
    if not (found := [m.start() for m in re.finditer(rb"[^\0](?=\0\0|.\0\0)", data, re.S)]):
        return data
    start = chance.choice(found)
    old = data[start : start + width]
    near = int.from_bytes(old, "little") + chance.choice([-8, -1, 1, 8])
    new = (chance.choice([near, chance.choice(NUMBERS)]) % 256**width).to_bytes(width, "little")
    if width > 2 and chance.random() < 0.3:
        return data.replace(old, new)
    return data[:start] + new + data[start + width :]


def tokens(chance: Random, data: bytes) -> bytes:
    """Replace a number, a word or a string of some text."""
    if not (found := list(_TOKEN.finditer(data))):
        return data
    token, value, depth = chance.choice(found), _odd_value(chance), chance.choice(_DEPTHS)
    if chance.random() < 0.4:
        token = chance.choice([each for each in found if each[0][-1:].isdigit()] or found)
        value = chance.choice(NUMBERS)
    nested = b"[" * depth + token[0] + b"]" * depth
    new = [ascii(value).encode()] * 3 + [str(value).encode(errors="replace"), nested]
    new += [chance.choice(found)[0], b""]
    return data[: token.start()] + chance.choice(new) + data[token.end() :]


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def json_values(chance: Random, data: bytes) -> bytes:
    """Replace, rename, remove or bury one value of a document."""
    root = [json.loads(data)]
    places = list(_places(root))
    (parent, key), (other, other_key) = chance.choices(places, k=2)
    old, kind = parent[key], chance.randrange(10)
    if kind == 0 and parent is not root:
        del parent[key]
    elif kind == 1 and isinstance(parent, dict):
        parent[str(chance.choice([other_key, _odd_value(chance)]))] = parent.pop(key)
    elif kind == 2:
        parent[key] = json.loads(json.dumps(other[other_key]))
    elif kind == 3:
        parent[key] = "<buried>"
        (opening, closing), depth = chance.choice(_NESTINGS), chance.choice(_DEPTHS)
        buried = opening * depth + json.dumps(old).encode() + closing * depth
        return json.dumps(root[0]).encode().replace(b'"<buried>"', buried)
    elif kind < 7 and type(old) in (int, str):
        parent[key] = chance.choice(NUMBERS if type(old) is int else WORDS)
    else:
        parent[key] = _odd_value(chance)
    return json.dumps(root[0]).encode()


def opcodes(chance: Random, data: bytes) -> bytes:
    """Replace one step of any of the pickles that a file starts with."""
    stream, steps = io.BytesIO(data), []
    while data[stream.tell() :].startswith(b"\x80\x02"):
        steps += [(start, stream.tell(), arg) for _, arg, start in pickletools.genops(stream)]
    start, end, _ = chance.choice(steps)
    other_start, other_end, _ = chance.choice(steps)
    value = pickletools.optimize(pickle.dumps(_odd_value(chance), 2))[2:-1]
    buried = data[start:end] + pickle.TUPLE1 * chance.choice(_DEPTHS)
    new = chance.choice([value, value, value, data[other_start:other_end], buried, b""])
    if chance.random() < 0.4:  # a size, a stride or an offset
        start, end, _ = chance.choice([step for step in steps if data[step[0]] in b"JKM"] or steps)
        new = pickle.dumps(chance.choice(NUMBERS), 2)[2:-1]
    return data[:start] + new + data[end:]


def in_header(at: int, layout: str, mutation: Mutation) -> Mutation:
    """Change the text that follows a length, and keep that length true."""

    def change(chance: Random, data: bytes) -> bytes:
        start = at + struct.calcsize(layout)
        end = start + struct.unpack_from(layout, data, at)[0]
        text = mutation(chance, data[start:end])[: 256 ** (start - at) - 1]
        return data[:at] + struct.pack(layout, len(text)) + text + data[end:]

    return change


def in_metadata(key: str, mutation: Mutation) -> Mutation:
    def change(chance: Random, data: bytes) -> bytes:
        header = json.loads(data)
        notes = header["__metadata__"]
        notes[key] = mutation(chance, notes[key].encode()).decode("latin-1")
        return json.dumps(header).encode()

    return change


def in_member(suffix: str, mutation: Mutation) -> Mutation:
    """Change a member of a zip archive, and keep the sizes and checksums true."""

    def change(chance: Random, data: bytes) -> bytes:
        result = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
            chosen = chance.choice([name for name in old.namelist() if name.endswith(suffix)])
            for member in old.infolist():
                part = old.read(member)
                new.writestr(member, mutation(chance, part) if member.filename == chosen else part)
        return result.getvalue()

    return change


def in_gzip(mutation: Mutation) -> Mutation:
    return lambda chance, data: gzip.compress(mutation(chance, gzip.decompress(data)), mtime=0)
