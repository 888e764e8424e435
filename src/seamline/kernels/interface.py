"""The kernel interface.

Calling a kernel computes nothing: it binds its arguments and appends an op to a list, which is then replayed at
every step. So buffers are static, and whatever differs between steps (row counts, offsets, positions, pages) is an
int32 in memory that the op reads when it runs. Zero rows, zero heads and zero columns are ordinary.

Activations are float32. A sum that ranks will add is float32 too, or float64 in exact mode: each grain is then
computed in float32, rounded to a multiple of GRID, and added exactly, so that order cannot matter.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import TYPE_CHECKING

from seamline.errors import CheckpointError
from seamline.kernels.fp8 import Fp8Rows
from seamline.kernels.sampling import Draw, Drawn

if TYPE_CHECKING:
    from torch import Tensor

PAGE_TOKENS = 16
GRID = 2.0**-28
EXACT_RANGE = GRID * 2.0**53  # float64 adds multiples of GRID exactly up to here
ROUNDING_BLOCK = 32  # columns that share one scale in `quantize`

Op = Callable[[], bool | None]
"""Runs one bound kernel or half an exchange. False means that it would have to wait for a rank of this process."""


@dataclass(frozen=True, eq=False)
class Rows:
    """A static buffer whose first `count` rows are live. No kernel reads or writes the others."""

    data: Tensor  # [capacity, width] or [capacity, heads, width]; only the last axis must be contiguous
    count: Tensor  # one int32
    adapters: Tensor | None = None  # int32 [capacity]: each row's, counted from 1, where the engine has any

    @property
    def width(self) -> int:
        return self.data.shape[-1]

    def columns(self, start: int, stop: int) -> Rows:
        return replace(self, data=self.data[..., start:stop])

    def split(self, *widths: int) -> list[Rows]:
        return [replace(self, data=part) for part in self.data.split(list(widths), dim=-1)]

    def as_integers(self) -> Rows:
        """The same float32 memory, read as int32."""
        import torch  # Only ranks make Rows, and the front process is spared the import.

        return replace(self, data=self.data.view(torch.int32))

    def heads(self, heads: int, width: int) -> Rows:
        return replace(self, data=self.data.unflatten(-1, (heads, width)))


@dataclass(frozen=True)
class Activation:
    """Applied to a matmul's output. A gated matrix holds gate rows then up rows, and gives `f(gate) * up`.

    A cap c is soft, `c * tanh(x / c)`. In full, silu is `capped(x) * sigmoid(slope * x)`.
    """

    function: str = "silu"  # silu, sigmoid, softplus, relu2 or identity, which is only capped
    gated: bool = True
    slope: float = 1.0
    cap: float = inf
    up_cap: float = inf
    limit: float = inf  # the gate is clipped above it, and up on both sides
    limit_after: bool = False  # clip `f(gate)`, not the gate
    up_offset: float = 0.0  # added last

    def __post_init__(self) -> None:
        if min(self.cap, self.up_cap, self.limit) <= 0:
            raise CheckpointError("The config's swiglu_limit and activation_situ betas must be above 0. Correct it.")


@dataclass(frozen=True, eq=False)
class Matrix:
    """A stack of equal weight matrices [outputs, inputs] in a backend's own packing.

    It computes `activation((x @ weight.T + term(x)) * scale + bias)`, with the term of the row's adapter if it has
    one. With another `data` of equal row width, it is a stack of other matrices.
    """

    data: Tensor  # uint8 [stack, bytes]; the stack axis may be strided
    outputs: int  # before a gate halves them
    inputs: int
    format: str  # float32, bfloat16, float16, int8, int4, or fp8/BLOCK (see fp8.py)
    grain: int  # of the inputs; a quantised format has blocks of quantization_block(grain) inputs
    scale: Tensor | None = None  # float32 [outputs]
    bias: Tensor | None = None  # float32 [outputs]
    activation: Activation | None = None
    terms: tuple[Term | None, ...] = ()  # one for each adapter, or none at all

    @property
    def width(self) -> int:
        return self.outputs // 2 if self.activation and self.activation.gated else self.outputs


@dataclass(frozen=True, eq=False)
class Term:
    """An adapter's low-rank addition to a stack: `x @ narrow.T @ widen.T`. Each grain of x brings its own part.

    A factor is float32 or bfloat16, and is as long a stack, or one matrix for all. `widen` is packed as gated if the
    stack is, and carries the stack's activation only to say so.
    """

    narrow: Matrix
    widen: Matrix


@dataclass(frozen=True, eq=False)
class Pages:
    """One layer's cached keys and values in a backend's own layout. Slot = page * PAGE_TOKENS + offset."""

    data: Tensor  # [pages, ...]; may hold anything, NaN included, wherever nothing has been stored
    heads: int
    key_width: int
    value_width: int
    values_in_keys: bool  # MLA: a value is the start of its key, and is stored once


@dataclass(frozen=True, eq=False)
class Context:
    """Which cached keys each query row sees: those at positions 0 to its own. Rows come in any order."""

    positions: Tensor  # int32 [capacity]
    first_page: Tensor  # int32 [capacity]: where the row's sequence begins in `pages`
    pages: Tensor  # int32: the page lists of all sequences, end to end
    window: int | None = None  # it sees only so many, its own the last
    selected: Rows | None = None  # int32 [rows, cache heads, most]: it sees only these positions, ascending, then -1
    reach: int | None = None  # every position is below this, for kernels whose shapes are fixed


@dataclass(frozen=True)
class Selection:
    """Sparse attention's choice of the best `units` blocks of `block` tokens. The lowest wins a tie."""

    units: int
    block: int = 1
    local: int = 0  # so many of the latest candidates always win

    @property
    def most(self) -> int:
        """The longest list: the units, and an unfinished block."""
        return (self.units + 1) * self.block - 1


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Rows in token order, for a kernel that carries state. A row at position 0 starts from zero state."""

    positions: Tensor  # int32 [capacity]
    states: Tensor  # int32 [capacity]: the state slot of the row's sequence


@dataclass(frozen=True, eq=False)
class Routing:
    """Choose `k` experts by score plus bias, within the best groups. The lowest index wins a tie."""

    k: int
    score: str = "softmax"  # or sigmoid
    bias: Tensor | None = None  # float32 [experts]; it steers the choice, and stays out of the weights
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1  # a group is ranked by the sum of its best one or two
    renormalize: bool = False
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Unfinalized:
    """Each row's chosen experts' weighted outputs, not yet summed. Only the choices within `held` were written."""

    parts: Rows  # [capacity, k, width]
    ids: Rows  # int32 [capacity, k]
    held: range


@dataclass(frozen=True, eq=False)
class AddNorm:
    """`residual += scale * x`, then `out = rms_norm(residual)`."""

    residual: Rows
    scale: float
    weight: Tensor
    eps: float
    out: Rows


class Kernels(ABC):
    """Appends ops to `ops`. Under `limit`, a grain beyond that size, or a NaN, turns its sum into NaN."""

    def __init__(self, ops: list[Op], limit: float) -> None:
        self.ops = ops
        self.limit = limit

    @abstractmethod
    def take(self, x: Rows, out: Rows, *, first: Tensor | None = None, index: Tensor | None = None) -> None:
        """For out's live rows, `out[i] = x[i]`, `x[first + i]` or `x[index[i]]`. Any one dtype, with heads or not."""

    @abstractmethod
    def fill(self, out: Rows, row: Tensor | None = None) -> None:
        """`out[i] = row`, or zero. Into float64, the float32 `row` is one grain."""

    @abstractmethod
    def add(
        self, x: Rows, into: Rows, scale: float = 1.0, *, first: Tensor | None = None, index: Tensor | None = None
    ) -> None:
        """For x's live rows in order, add `scale * x[i]` to `into[i]`, `into[first + i]` or `into[index[i]]`.

        An index may repeat. Float64 added into float32 is rounded to float32 first.
        """

    @abstractmethod
    def rms_norm(self, x: Rows, weight: Tensor, eps: float, out: Rows) -> None:
        """Over the last axis. `weight` is float32 [width], and `out` may be `x`."""

    @abstractmethod
    def layer_norm(self, x: Rows, weight: Tensor, bias: Tensor, eps: float) -> None:
        """In place."""

    @abstractmethod
    def add_norm(self, x: Rows, then: AddNorm) -> None:
        """`add` then `rms_norm`, with the same bits."""

    @abstractmethod
    def squares(self, x: Rows, out: Rows) -> None:
        """`out[i, h] = sum(x[i, h] ** 2)`: each head's part in a norm that crosses ranks."""

    @abstractmethod
    def norm_across(self, x: Rows, squares: Rows, first_head: int, group: int, weight: Tensor, eps: float) -> None:
        """RMS-norm x [rows, heads, width] in place, over groups of `group` heads of which it may hold only some.

        `squares` [rows, all heads] has every head's, and a group's are added in order. `weight` is [heads * width].
        """

    @abstractmethod
    def gate(self, x: Rows, gates: Rows, function: str) -> None:
        """`x *= function(gates)`. The gates have x's shape, or width 1."""

    @abstractmethod
    def lookup(self, table: Matrix, ids: Tensor, first_id: int, out: Rows) -> None:
        """`out[i]` is row `ids[i] - first_id` of the table's weights, or zero where it has no such row."""

    @abstractmethod
    def matmul(self, x: Rows, matrix: Matrix, out: Rows) -> None:
        """With heads, head h meets matrix h of the stack. A float64 `out` takes no bias and no activation."""

    @abstractmethod
    def angles(self, positions: Tensor, frequencies: Tensor, scale: float, out: Rows) -> None:
        """`out[i] = scale * [cos | sin](positions[i] * frequencies)`, the product being rounded to float32."""

    @abstractmethod
    def rope(self, x: Rows, angles: Rows, interleaved: bool) -> None:
        """Rotate x [rows, heads, width] in place. Pairs are adjacent if interleaved, or else half a width apart."""

    @abstractmethod
    def store(self, keys: Rows, values: Rows | None, slots: Tensor, cache: Pages) -> None:
        """Write [rows, heads, width] to the cache, rounded to its dtype."""

    @abstractmethod
    def attend(
        self,
        queries: Rows,
        cache: Pages,
        cache_head: Sequence[int],
        context: Context,
        scale: float,
        out: Rows,
        sinks: Tensor | None = None,
    ) -> None:
        """Causal attention of [rows, heads, key width]. Query head h reads `cache_head[h]`, which never decreases.

        A head's sink is one more score in its softmax, with no value.
        """

    @abstractmethod
    def select(
        self, queries: Rows, weights: Rows | None, cache: Pages, context: Context, rule: Selection, out: Rows
    ) -> None:
        """Write a `Context.selected`, from a cache with one head.

        With `weights` [rows, heads] there is one list. A finished block scores `sum(weights * relu(queries @ key))`
        by its last key, and the unfinished one is added free. Without, each head has a list, and any block that
        has begun scores its largest `query @ key`.
        """

    @abstractmethod
    def pool(self, cache: Pages, context: Context, bias: Tensor, out: Rows) -> None:
        """For a row that ends a block of `len(bias)` tokens, the block's keys weighted by `softmax(values + bias)`.

        The softmax is over the tokens, for each column apart. Other rows get zeros.
        """

    @abstractmethod
    def route(self, logits: Rows, routing: Routing, ids: Rows, weights: Rows) -> None:
        """Write each row's `k` experts, best first, and their weights. Any NaN gives NaN weights, but valid ids."""

    @abstractmethod
    def experts(self, x: Rows, weights: Rows, up: Matrix, down: Matrix | None, out: Unfinalized) -> None:
        """`out.parts[i, j] = weights[i, j] * down(up(x[i]))` of expert `out.ids[i, j]`, where the stacks hold it.

        Without `down` the parts are float32.
        """

    @abstractmethod
    def finalize(self, x: Unfinalized, plus: Rows | None, out: Rows) -> None:
        """`out[i]` = `plus[i]` or zero, plus row i's held parts in order. `out` may be `plus`."""

    @abstractmethod
    def identity_experts(self, x: Rows, ids: Rows, weights: Rows, first_id: int, out: Rows) -> None:
        """`out[i] = x[i]` times the summed weights of its choices from `first_id` up. It is one grain."""

    @abstractmethod
    def dispatch(self, ids: Rows, owners: Sequence[range], index: Tensor, edges: Tensor) -> None:
        """List in `index[edges[p]:edges[p + 1]]`, in order, the rows that chose an expert in `owners[p]`."""

    @abstractmethod
    def quantize(self, x: Rows, format: str, out: Rows) -> None:
        """Round to fp8 (E4M3) or fp4 (E2M1), as `rounded_bytes(width, format)` bytes a row.

        A block's scale is the least power of two, from 2**-126 up, that brings it within the format's range.
        Ties go to even. A block with a NaN or an infinity comes back as NaN.
        """

    @abstractmethod
    def dequantize(self, x: Rows, format: str, out: Rows) -> None: ...

    @abstractmethod
    def conv(self, x: Rows, weight: Tensor, bias: Tensor, order: Recurrence, state: Tensor, out: Rows) -> None:
        """Causal depthwise convolution, then SiLU. `weight` is [taps, width]; `state` [slots, taps - 1, width]."""

    @abstractmethod
    def mamba_scan(
        self, x: Rows, b: Rows, c: Rows, dt: Rows, heads: MambaHeads, order: Recurrence, state: Tensor, out: Rows
    ) -> None:
        """Mamba-2, one row after another. With `t = clamp(softplus(dt + dt_bias))`, for each head:

        `state = exp(t * a) * state + outer(b, t * x)`, and `out = c @ state + d * x`.
        x and out are [rows, heads, width], b and c [rows, groups, size], and state [slots, heads, size, width].
        """

    @abstractmethod
    def delta_scan(
        self, q: Rows, k: Rows, v: Rows, gates: DeltaGates, order: Recurrence, state: Tensor, out: Rows
    ) -> None:
        """The gated delta rule, one row after another. With q and k of length 1, for each head:

        `state *= exp(g)`, `state += outer(k, sigmoid(beta) * (v - k @ state))`, and `out = q @ state / sqrt(size)`.
        v and out are [rows, heads, width], q and k [rows, groups, size], and state [slots, heads, size, width].
        """

    @abstractmethod
    def softmax(self, x: Rows) -> None:
        """In place, over a few columns."""

    @abstractmethod
    def blend(self, x: Rows, plus: Rows | None, weights: Rows, out: Rows) -> None:
        """`out[i] = weights[i] @ x[i]` over x's heads, with the sum `plus` as one more. `out` may be `x`."""

    @abstractmethod
    def connect(self, mixes: Rows, rule: Connections, reading: Rows, writing: Rows | None) -> None:
        """The `blend` weights of hyper-connections over n streams: `reading` [rows, n] and `writing` [rows, n, n + 1].

        `mixes` has n logits for reading, then any n for the output, then any n * n from stream to stream. Without
        the last, each stream stays itself.
        """


@dataclass(frozen=True, eq=False)
class Connections:
    scales: Tensor  # float32, one for each part of the mixes
    bias: Tensor  # float32, one for each mix; added after the scale
    eps: float  # added to the reading weights and the softmax, and to Sinkhorn's divisors
    output_scale: float  # the output's weights are `output_scale * sigmoid + output_eps`
    output_eps: float
    iterations: int  # of Sinkhorn's, which makes the stream-to-stream weights doubly stochastic


@dataclass(frozen=True, eq=False)
class DeltaGates:
    """`g = -rate * softplus(forget + bias)`, or with a floor, `floor * sigmoid(rate * (forget + bias))`."""

    group: Sequence[int]  # which of q's and k's groups each head reads
    beta: Rows  # [rows, heads]
    forget: Rows  # [rows, heads, 1 or size]
    bias: Tensor  # float32, like one row of `forget`
    rate: Tensor  # float32 [heads]
    floor: float | None


@dataclass(frozen=True, eq=False)
class MambaHeads:
    group: Sequence[int]  # which of b's and c's groups each head reads
    a: Tensor  # float32 [heads], negative
    d: Tensor
    dt_bias: Tensor
    dt_limits: tuple[float, float]


def grain_limit(grains: int) -> float:
    """The largest grain of which so many still add exactly."""
    return EXACT_RANGE / (1 << (grains - 1).bit_length())


def rounded_bytes(width: int, format: str) -> int:
    """The size of one row after `quantize`: whole blocks of codes, and one exponent byte for each."""
    return -(-width // ROUNDING_BLOCK) * (1 + (ROUNDING_BLOCK if format == "fp8" else ROUNDING_BLOCK // 2))


class Program(ABC):
    """A list of ops, ready to replay."""

    @abstractmethod
    def run(self) -> bool:
        """Run to the end and return True; or return False at an op that must wait, and go on from it next time."""


class Backend(ABC):
    """Owns the layout of weights and caches, and the threads that run ops."""

    device: str = "cpu"  # PyTorch's name for where its tensors lie

    @abstractmethod
    def pack(
        self, weights: Iterable[Tensor | Fp8Rows], shape: tuple[int, int, int], format: str, grain: int, gated: bool
    ) -> Tensor:
        """`Matrix.data` for `shape` [stack, outputs, inputs].

        `weights` yields the stack's rows in order, in pieces [rows, inputs] of any float dtype that each lie within
        one matrix, so that loading never holds much more than the packed result. An fp8 format takes `Fp8Rows`.
        """

    @abstractmethod
    def pages(self, count: int, heads: int, key_width: int, value_width: int, in_keys: bool, dtype: str) -> Pages:
        """Allocate a cache in float32, bfloat16 or float16. Memory is touched only as pages are used."""

    @abstractmethod
    def kernels(self, ops: list[Op], limit: float) -> Kernels: ...

    @abstractmethod
    def program(self, ops: Sequence[Op]) -> Program: ...

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Drawn]:
        """Answer one draw for each of the first rows of float32 [capacity, vocabulary], at once. It may edit them."""

    def start_sampling(self, logits: Tensor, draws: Sequence[Draw]) -> Callable[[], list[Drawn]]:
        """As `sample`, but the host waits for a device only when it asks for the answers."""
        drawn = self.sample(logits, draws)
        return lambda: drawn
