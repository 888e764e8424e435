"""Hardware profiles: a few figures for one device and its links, from a TOML file."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from seamline.checkpoint.files import MOST_NESTING, brief, nests_beyond, read_text
from seamline.errors import InputError
from seamline.flags import one_of

PROFILES = Path(__file__).with_name("profiles")
CONSTANTS = Path(__file__).with_name("gpu_constants.toml")
FORMATS = ("bfloat16", "float16", "float32", "fp8", "fp4", "int8", "int4")
SMALLEST, LARGEST = 1e-6, 1e9  # within these, no product of figures overflows
MOST_ADVISED_RANKS = 1024  # beyond it a search would take minutes

_MAY_BE_ZERO = ("reserved_gb", "common_gb", "imbalance", "burst")  # and the latencies


@dataclass(frozen=True)
class Hardware:
    """Bandwidths are for one device, in one direction. A gigabyte is 10^9 bytes."""

    name: str
    memory_gb: float
    memory_gb_per_s: float
    tflops: Mapping[str, float]  # by the format of the weights. One that is missing runs as bfloat16 does
    devices_per_host: int
    link_gb_per_s: float  # within a host
    network_gb_per_s: float  # between hosts

    # A profile may leave these to gpu_constants.toml, which says what each is.
    device: str
    capability: int
    shared: bool
    activation_bytes: int
    prefill_rows: int
    reserved_gb: float
    common_gb: float
    network_us: float
    memory_efficiency: float
    arithmetic_efficiency: float
    link_efficiency: float
    kernel_us: float
    link_us: float
    step_us: float
    request_us: float
    imbalance: float
    burst: float

    def bytes_per_second(self, ranks: int) -> float:
        """Of one rank's memory, when so many run."""
        return self.memory_gb_per_s * 1e9 * self.memory_efficiency / (ranks if self.shared else 1)

    def reserved_bytes(self, ranks: int) -> int:
        """What one of so many ranks needs beside weights, cache and buffers."""
        return round((self.reserved_gb + self.common_gb / ranks) * 1e9)

    def flops(self, format: str, ranks: int) -> float:
        peak = self.tflops.get(format.partition("/")[0], self.tflops["bfloat16"])
        return peak * 1e12 * self.arithmetic_efficiency / (ranks if self.shared else 1)


def built_in() -> list[str]:
    return sorted(path.stem for path in PROFILES.glob("*.toml"))


def load_hardware(name: str) -> Hardware:
    """A built-in profile by its name, or a user's by its path."""
    if name.lower() in built_in():
        return _read(PROFILES / f"{name.lower()}.toml")
    if not name.lower().endswith(".toml"):
        raise InputError(f"--hardware cannot be {brief(name)}. Use {one_of([*built_in(), 'local', 'a .toml file'])}.")
    return _read(Path(os.path.expanduser(name)))  # noqa: PTH111, since Path.expanduser raises for an unknown user


def _read(path: Path) -> Hardware:
    remedy = f"{PROFILES / 'h100.toml'} is a profile to start from."
    text = read_text(path)
    try:
        given = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. {remedy}") from None
    if nests_beyond(given, MOST_NESTING):
        raise InputError(f"{path} nests more than {MOST_NESTING} levels deep. {remedy}")
    values: dict[str, Any] = {"name": path.stem} | tomllib.loads(read_text(CONSTANTS)) | given
    if values["shared"] is True and "device" not in given:
        values["device"] = "cpu"
    kinds = {entry.name: entry.type for entry in fields(Hardware)}
    for key in sorted(values.keys() - kinds):
        raise InputError(f"{path} has the unknown key {brief(key)}. The keys are {', '.join(kinds)}.")
    if isinstance(table := given.get("tflops"), dict) and (misplaced := sorted(table.keys() & kinds)):
        raise InputError(f"In {path}, {misplaced[0]} stands within [tflops]. Move it above that line.")
    for key, kind in kinds.items():
        if key not in values:
            raise InputError(f"{path} has no {key}. {remedy}")
        if wanted := _unmet(key, kind, values[key]):
            raise InputError(f"In {path}, {key} cannot be {brief(values[key])}. Use {wanted}.")
    return Hardware(**values)


def _unmet(key: str, kind: object, value: Any) -> str | None:
    """What a value should be, unless it is."""
    if kind in (str, bool):
        return None if type(value) is kind else "text in quotes" if kind is str else "true or false"
    if key == "tflops":
        fine = isinstance(value, dict) and "bfloat16" in value and value.keys() <= set(FORMATS)
        fine = fine and not any(_unmet(format, float, peak) for format, peak in value.items())
        return None if fine else f"a table of positive numbers for bfloat16, and for any of {', '.join(FORMATS[1:])}"
    least = 1 if kind is int else 0 if key.endswith("_us") or key in _MAY_BE_ZERO else SMALLEST
    most = (
        1
        if key.endswith("_efficiency") or key == "burst"
        else MOST_ADVISED_RANKS
        if key == "devices_per_host"
        else LARGEST
    )
    fine = type(value) in (int, kind) and least <= value <= most
    return None if fine else f"a {'whole ' * (kind is int)}number from {least:g} to {most:g}"
