"""Seeded changes to parsed values and to bytes."""

import copy
import json
import math

NUMBERS = [
    *(0, -1, 1, 2, 3, 5, 7, 15, 17, 33, 255, 4096, 65_535, 65_536, 1 << 20, 2**31 - 1, 2**31, 2**63, -(2**63), 10**400),
    *(0.5, -0.5, 2.0, 1e-45, 1e-320, 1e30, 1e39, -1e39, 1e308, math.inf, -math.inf, math.nan),
]
TEXTS = [
    *("", " ", "0", "é ü", "\0", "\ud800", "a" * 5000, ".." + "/.." * 3, "/", "a\\b", "a" * 300 + ".safetensors"),
    *("*", "(", "re:[", "re:(a{999}){999}", "(a{999}){999}", "(" * 2000, "{{", "{% for %}"),
]
SHAPES = [None, True, False, [], {}, [[]], [None], [0], [-1, 2**31], {"": {}}, json.loads("[" * 28 + "]" * 28)]
TOKENS = [*(bytes([byte]) for byte in b'\0\xff\x80\r\n"\\[]{},:=.-e9 '), b"\xef\xbb\xbf", b"\xff\xfe", b"9" * 5000]
TOKENS += [b"[" * 3000, b'{"a":' * 3000, b"a." * 900, b"0x" + b"f" * 5000, b"\x91" * 3000, b"\xff" * 8]


def mutated(value, rng, keys=(), gently=False):
    """A copy with a few parts changed, which may gain some of `keys`. `gently` keeps most types."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice((1, 1, 2, 3))):
        places = list(_places(root))
        owner, key = rng.choice(places[1:] if len(places) > 1 and rng.random() < 0.99 else places)
        other, way = copy.deepcopy(rng.choice([each[at] for each, at in places])), rng.random()
        if owner is not root and way < 0.1:
            del owner[key]
        elif isinstance(owner, dict) and way < 0.3:
            owner[rng.choice(keys) if keys else rng.choice(TEXTS)] = _like(rng.choice([other, 1, 0.5, True]), rng)
        elif isinstance(owner, list) and owner is not root and way < 0.2:
            owner.insert(key, copy.deepcopy(owner[key]))
        elif way < 0.4 and (not gently or type(other) is type(owner[key])):
            owner[key] = other
        elif way < 0.75 or gently:
            owner[key] = _like(owner[key], rng)
        else:
            owner[key] = copy.deepcopy(rng.choice(rng.choice([NUMBERS, TEXTS, SHAPES])))
    return root[0]


def damaged(data, rng, tokens=TOKENS):
    """Bytes or text, with a few runs cut, repeated or replaced."""
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(data) + 1)
        run = data[at : at + rng.choice((0, 1, 1, 2, 8, len(data)))]
        noise = rng.randbytes(1) if isinstance(data, bytes) else chr(rng.randrange(0x300))
        data = data[:at] + rng.choice([data[:0], run * 2, noise, rng.choice(tokens)]) + data[at + len(run) :]
    return data


def as_file(value, rng, keys=()):
    """A JSON file with either its values or its bytes changed."""
    if rng.random() < 0.85:
        return json.dumps(mutated(value, rng, keys)).encode()
    return damaged(json.dumps(value).encode(rng.choice(["utf-8", "utf-8", "utf-16"])), rng)


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def _like(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, (int, float)):
        return rng.choice([value + 1, value - 1, value * 2, *rng.choices(NUMBERS, k=3)])
    if isinstance(value, str):
        return rng.choice([damaged(value, rng, TEXTS), rng.choice(TEXTS)])
    return value[::-1][: rng.randrange(len(value) + 1)] if isinstance(value, list) else rng.choice(NUMBERS)
