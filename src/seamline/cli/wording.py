"""Numbers as the commands write them."""

from collections.abc import Sequence


def plural(count: int, one: str, many: str | None = None) -> str:
    """`1 rank`, or `2 ranks`."""
    if count == 1:
        return f"1 {one}"
    return f"{count:,} {many or one + 's'}"


def runs(numbers: Sequence[int], separator: str) -> str:
    """`0-3 6 7`."""
    consecutive: list[list[int]] = []
    for number in numbers:
        if consecutive and number == consecutive[-1][-1] + 1:
            consecutive[-1].append(number)
        else:
            consecutive.append([number])
    words = []
    for run in consecutive:
        if len(run) > 2:
            words.append(f"{run[0]}-{run[-1]}")
        else:
            words += map(str, run)
    return separator.join(words)


def size(count: float) -> str:
    """A count of bytes, such as `1.5 GiB`."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count:.0f} B"


def duration(milliseconds: float) -> str:
    if milliseconds >= 1000:
        return f"{milliseconds / 1000:,.1f} s"
    if milliseconds >= 100:
        return f"{milliseconds:.0f} ms"
    if milliseconds >= 1:
        return f"{milliseconds:.1f} ms"
    return f"{milliseconds:.2g} ms"
