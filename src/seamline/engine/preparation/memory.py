"""How much memory a model needs on each rank, and how much cache the rest of the machine affords."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from seamline.advice.budget import CACHE_SHARE, SNAPSHOT_SHARE, Budget, RankMemory, step_bytes_per_row
from seamline.blocks.decoder import Decoder
from seamline.checkpoint.config import Config
from seamline.engine.preparation.hosts import ranks_on
from seamline.engine.settings import Settings
from seamline.errors import InputError
from seamline.kernels.operands import PAGE_TOKENS
from seamline.loading.counting import CountingLoader, Stack
from seamline.loading.precision import Precision
from seamline.planning.layout import Layout
from seamline.planning.plan import Plan

LEAST_PAGE_BYTES = 4096  # the scheduler lists every page, so even an empty one has a price
MOST_PAGES = 2**31 // PAGE_TOKENS - 1  # slots are int32

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class CacheConfig:
    """Each is for one DP group."""

    context: int  # the most tokens of one request
    pages: int
    rows: int  # the most in one step
    running: int  # requests, and so slots of recurrent state
    snapshots: int = 0  # further slots, for the state after cached prefixes

    @property
    def listed_pages(self) -> int:
        """The most that one step's requests can list, shared pages counting each time."""
        return min(self.running, self.rows) * min(self.pages, -(-self.context // PAGE_TOKENS))


def precision_of(settings: Settings, config: Config) -> Precision:
    """A float16 checkpoint keeps its weights and cache in float16, and multiplies in float32."""
    width = config.dtype if settings.dtype == "auto" else settings.dtype
    cache = width if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
    dtype = "bfloat16" if width == "bfloat16" else "float32"
    return Precision(config.dtype, dtype, cache, settings.quantization, scheme=config.fp8)


def precision_to_count(settings: Settings, config: Config, decoder: Decoder) -> Precision:
    """For a survey, which then counts each weight as its file holds it."""
    precision = precision_of(settings, config)
    return precision if settings.load_format == "dummy" else precision.with_files(config, decoder.name_map)


def with_dtypes(settings: Settings, config: Config) -> Settings:
    """`auto` follows the model's checkpoint, for its draft too."""
    precision = precision_of(settings, config)
    return replace(settings, dtype=precision.dtype, kv_cache_dtype=precision.cache)


def memory_per_rank(settings: Settings, config: Config, decoder: Decoder) -> list[RankMemory]:
    """Of the model alone, for the ranks of one replica. The weights need not be there."""
    plan, precision = decoder.plan(settings.layout, settings.numerics), precision_to_count(settings, config, decoder)
    rows, context = _most_rows(settings, decoder), settings.context_length or decoder.context_length
    return [
        rank_memory(CountingLoader(precision, rows=rows, context=context), decoder, plan, rank)
        for rank in range(settings.layout.replica_ranks)
    ]


def rank_memory(
    counter: CountingLoader, decoder: Decoder, plan: Plan, rank: int, lender: CountingLoader | None = None
) -> RankMemory:
    """Loads the rank's stages into `counter`, and sums up what they hold."""
    body, seen = set[Stack](), 0
    for index, _ in decoder.load(plan, rank, counter, lender):
        if 0 < index < len(plan.parts) - 1:
            body.update(counter.stacks[seen:])
        seen = len(counter.stacks)
    held = counter.weight_bytes, counter.cache_bytes_per_token, counter.state_bytes_per_request
    return RankMemory(*held, step_bytes_per_row(body, plan.layout, plan.numerics))


def tensor_shapes(counter: CountingLoader, decoder: Decoder, lender: CountingLoader | None = None) -> Shapes:
    """The tensors that a checkpoint must hold, by a `counter` that notes names."""
    rank_memory(counter, decoder, decoder.plan(Layout()), 0, lender)
    return counter.shapes


def size_caches(settings: Settings, decoder: Decoder, memory: list[RankMemory], *available_bytes: int) -> CacheConfig:
    """Size the caches, or say why the model cannot run here. This host's ranks share one memory, or have one each."""
    own = [memory[rank % len(memory)] for rank in ranks_on(settings)]
    sharers = [own] if len(available_bytes) == 1 else [[rank] for rank in own]
    each = [_fit(settings, decoder, *pair) for pair in zip(sharers, available_bytes, strict=True)]
    return CacheConfig(*map(min, zip(*map(astuple, each), strict=True)))


def _fit(settings: Settings, decoder: Decoder, memory: Sequence[RankMemory], available_bytes: int) -> CacheConfig:
    context = settings.context_length or decoder.context_length
    if context > decoder.context_length:
        raise InputError(
            f"--context-length {context} is beyond the model's {decoder.context_length} positions. Use at most that, "
            """or raise it knowingly with --json-model-override-args '{"max_position_embeddings": ...}'."""
        )
    on_host, processes = settings.device in ("auto", "cpu"), 1 if settings.in_process else len(memory)
    most_rows = min(_most_rows(settings, decoder), settings.max_total_tokens or MOST_PAGES * PAGE_TOKENS)
    budget = Budget.of(memory, available_bytes, rows=most_rows, processes=processes, on_host=on_host)
    free, page = budget.free_bytes, budget.cache_bytes_per_token * PAGE_TOKENS
    if free < page:
        where = "" if on_host else f" on one {settings.device} device"
        remedy = (
            "--quantization int8 or int4, fewer ranks or copies of the weights, or a larger machine"
            if on_host
            else "--quantization fp8, a smaller --chunked-prefill-size, more devices with --tp-size or --pp-size, "
            "or --device cpu"
        )
        raise InputError(
            f"The model needs {_gigabytes(available_bytes - free + page)} of memory{where} on this layout, "
            f"{_gigabytes(budget.weight_bytes)} of it for weights, and {_gigabytes(available_bytes)} is available. "
            f"Use {remedy}."
        )

    if settings.max_total_tokens:
        pages = -(-settings.max_total_tokens // PAGE_TOKENS)
        if pages * page > free:
            raise InputError(
                f"--max-total-tokens {settings.max_total_tokens} needs {_gigabytes(pages * page)} of cache, and the "
                f"weights leave {_gigabytes(free)}. Use at most {free // page * PAGE_TOKENS}."
            )
        running = min(settings.max_running_requests, budget.state_slots(pages * page))
    else:
        running = min(settings.max_running_requests, budget.state_slots())
        pages = max(
            1, min(running * -(-context // PAGE_TOKENS), int(free * CACHE_SHARE) // max(page, LEAST_PAGE_BYTES))
        )
    pages = min(pages, MOST_PAGES)
    rows = min(_most_rows(settings, decoder), pages * PAGE_TOKENS)
    wanted = settings.max_state_snapshots if decoder.recurrent and not settings.disable_radix_cache else 0
    left = free - pages * page - (running - 1) * budget.state_bytes_per_request
    snapshots = min(wanted, pages, int(min(free * SNAPSHOT_SHARE, left)) // max(budget.state_bytes_per_request, 1))
    return CacheConfig(context, pages, rows, running, max(snapshots, 0))


def _most_rows(settings: Settings, decoder: Decoder) -> int:
    """With no limit on a chunk, a step holds at most one whole prompt and a decode of every other request."""
    if settings.chunked_prefill_size > 0:
        return settings.chunked_prefill_size
    return (settings.context_length or decoder.context_length) + settings.max_running_requests


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"
