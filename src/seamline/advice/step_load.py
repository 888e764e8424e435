"""What one step has to do, in averages: the cost model's stand-in for a step descriptor."""

from dataclasses import dataclass
from math import ceil

from seamline.planning.layout import BatchKind, Layout


@dataclass(frozen=True)
class StepLoad:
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

    def batch(self, layout: Layout) -> BatchKind:
        return layout.batches[-1] if self.prefill_rows else BatchKind.WHOLE

    def rows_on(self, span: int, layout: Layout, selected: bool = False) -> float:
        """The rows of one lane on the fullest block of `span` ranks. With `selected`, only those that need logits."""
        decodes = self.decodes / layout.lanes
        prefills = (self.prompts if selected else self.prefill_rows) / layout.lanes
        groups = span / layout.dp_group_ranks
        if groups >= 1:
            return decodes * min(groups, self.decoding_groups) + prefills * min(groups, self.prefilling_groups)
        group_rows = decodes + prefills
        return min(group_rows, ceil(group_rows * groups))
