"""The settings that change what is computed. A layout only changes where."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Numerics:
    """They set the type and the width of the rows that travel, so a plan depends on them. No weight does."""

    gather_dtype: str = "auto"  # "fp8" or "fp4" rounds a MoE's input, which then moves at that width
    exact: bool = False  # addends lie on a fixed grid, so their sum has the same bits in any order
    with_adapters: bool = False  # each row has an adapter's id, which a dispatch takes along

    @property
    def sum_dtype(self) -> str:
        """The type of an addend."""
        return "float64" if self.exact else "float32"


DEFAULT_NUMERICS = Numerics()
