"""What one step has to do, in round figures: the cost model's stand-in for a descriptor."""

from dataclasses import dataclass
from math import ceil

from seamline.planning.layout import Batch, Layout


@dataclass(frozen=True)
class Load:
    """The rows of the busiest DP group, and how many groups have such rows. All may be averages, and so fractions."""

    decodes: float = 0
    context: float = 0  # the tokens that a decoding request has cached
    decoding_groups: float = 1
    prefill_rows: float = 0
    prompt_tokens: float = 1  # of each prompt that those rows belong to
    prefilling_groups: float = 1

    @property
    def prompts(self) -> float:
        return self.prefill_rows / self.prompt_tokens

    def batch(self, layout: Layout) -> Batch:
        return layout.batches[-1] if self.prefill_rows else Batch.WHOLE


class RowCounts:
    """How many rows of a load the fullest block of ranks holds, in one of `lanes` equal microbatches."""

    def __init__(self, layout: Layout, load: Load, lanes: int = 1) -> None:
        self._group_ranks, self._load, self._lanes = layout.dp_group_ranks, load, lanes

    def on(self, span: int, selected: bool = False) -> float:
        """With `selected`, only the rows that need logits."""
        load, groups = self._load, span / self._group_ranks
        decodes, prefills = load.decodes / self._lanes, (load.prompts if selected else load.prefill_rows) / self._lanes
        if groups >= 1:
            return decodes * min(groups, load.decoding_groups) + prefills * min(groups, load.prefilling_groups)
        return min(decodes + prefills, ceil((decodes + prefills) * groups))
