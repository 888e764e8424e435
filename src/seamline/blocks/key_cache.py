"""One layer's cached keys and values. With a window, each request keeps only a ring of its latest."""

from collections.abc import Sequence
from dataclasses import replace

from seamline.errors import CheckpointError
from seamline.executor.tracer import Tracer
from seamline.kernels.operands import Context, Rows
from seamline.loading.loader import Loader


class KeyCache:
    def __init__(
        self, loader: Loader, heads: int, widths: Sequence[int], window: int | None = None, in_keys: bool = False
    ) -> None:
        """`widths` are a key's and a value's. A value may be the start of its key."""
        if widths[0] % 2:
            raise CheckpointError(f"By the config, a key is {widths[0]} wide. Seamline implements only even widths.")
        self._window, self._ring = window, loader.ring(window)
        self.pages = loader.pages(heads, widths[0], widths[1], in_keys, self._ring)

    def store(self, entries: Rows, tracer: Tracer) -> None:
        """`entries` has all the DP group's rows: each head's key, and then each head's value."""
        pages = self.pages
        keys, values = entries.split(pages.heads * pages.key_width, entries.width - pages.heads * pages.key_width)
        own_values = None if pages.values_in_keys else values.heads(pages.heads, pages.value_width)
        tracer.kernels.store(
            keys.heads(pages.heads, pages.key_width), own_values, tracer.tables.slots(self._ring), pages
        )

    def context(self, span: int, tracer: Tracer, selected: Rows | None = None) -> Context:
        return replace(tracer.tables.context(span, self._ring), window=self._window, selected=selected)
