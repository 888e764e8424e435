"""MLA's `kv_b_proj`, which the converter splits into a stack for the keys and a stack for the values.

Attention multiplies by each head's key rows transposed, and by its value rows as they are. The file holds just those
matrices, so both keep their codes, each in its own type.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from seamline.checkpoint.weights import Ranges, Transposed, Weight
from seamline.kernels.formats import Format
from seamline.kernels.quantized_rows import QuantizedRows

if TYPE_CHECKING:
    from torch import Tensor


class KvUpProjection(Weight):
    """From keys [heads, latent, plain] and values [heads, value, latent]. Its own format is that of the values."""

    def __init__(self, keys: Weight, values: Weight) -> None:
        num_heads, latent, self._key_rows = keys.shape
        self._head_rows = self._key_rows + values.shape[1]
        super().__init__(values.stored_name, (num_heads * self._head_rows, latent), [*values.parts, *keys.parts])
        self.keys = keys
        self._values = values

    @property
    def format(self) -> Format:
        return self._values.format

    def read(self, ranges: Ranges) -> Tensor:
        import torch

        rows, columns = ranges
        parts = []
        while rows:
            head, within_head = self.locate(rows)
            if within_head.start < self._key_rows:
                count = min(len(rows), self._key_rows - within_head.start)
                parts.append(self.keys.entry(head).read((columns, within_head[:count])).T)
            else:
                count = min(len(rows), self._head_rows - within_head.start)
                parts.append(self._values.entry(head).read((self._value_rows(within_head[:count]), columns)))
            rows = rows[count:]
        return torch.cat(parts)

    def read_quantized(self, rows: range, columns: range, format: Format) -> QuantizedRows:
        """Of one head's value rows."""
        head, within_head = self.locate(rows)
        return self._values.entry(head).read_quantized(self._value_rows(within_head), columns, format)

    def transposed(self) -> Weight:
        return _TransposedKeys(self)

    def locate(self, rows: range) -> tuple[int, range]:
        """The head in which the rows begin, and the same rows counted from its first."""
        head, start = divmod(rows.start, self._head_rows)
        return head, range(start, start + len(rows))

    def _value_rows(self, within_head: range) -> range:
        assert self._key_rows <= within_head.start < within_head.stop <= self._head_rows
        return range(within_head.start - self._key_rows, within_head.stop - self._key_rows)


class _TransposedKeys(Transposed):
    def __init__(self, projection: KvUpProjection) -> None:
        super().__init__(projection)
        self._projection = projection

    @property
    def format(self) -> Format:
        return self._projection.keys.format

    def read_quantized(self, rows: range, columns: range, format: Format) -> QuantizedRows:
        """Of one head's key columns."""
        head, within_head = self._projection.locate(columns)
        return self._projection.keys.entry(head).read_quantized(rows, within_head, format)
