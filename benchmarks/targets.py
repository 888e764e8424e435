"""The project's targets, each as one ratio of measurements and its bound."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from statistics import median

from benchmarks import footprint, sharing
from benchmarks.contenders import GGUF_TYPES
from benchmarks.results import Results
from benchmarks.workloads import LARGE, USUAL, WORKLOADS, Model, Timing


@dataclass(frozen=True)
class Figure:
    value: float
    runs: frozenset[str]  # Machines drift, so a ratio counts only if this holds one run.


@dataclass(frozen=True)
class Target:
    title: str
    measured: Figure | None
    bound: float | None  # None: shown only
    at_most: bool = False
    met_otherwise: bool = False

    @property
    def met(self) -> bool | None:
        if self.measured is None or self.bound is None or len(self.measured.runs) > 1:
            return None
        value = self.measured.value
        return self.met_otherwise or (value <= self.bound if self.at_most else value >= self.bound)


def targets(model: Model, results: Results) -> Iterator[Target]:
    """The same titles, in the same order, for every model and whatever has been measured."""

    def figure(field: str, part: str, *key: str) -> Figure | None:
        if record := results.get(part, model.name, *key):
            value = record[field]
            return Figure(median(value) if isinstance(value, list) else value, frozenset([record["run"]]))
        return None

    def speedup(heat: str, workload: str, engine: str, *others: str) -> Figure | None:
        ours, *theirs = (figure("tokens_per_s", heat, workload, name) for name in (engine, *others))
        return _ratio(ours, None if None in theirs else max(theirs, key=lambda other: other.value))

    decode, bandwidth = (
        figure("tokens_per_s", "peers", "decode", "seamline"),
        figure("bytes_per_s", "peers", "bandwidth"),
    )
    share = _bandwidth_share(model, decode, bandwidth)
    for name, bound in zip(USUAL, (1.2, 1.3 if model.name == "smollm2" else 1.5, 1.5), strict=True):
        lead = speedup("peers", name, "seamline", "llama.cpp", "vllm")
        at_the_limit = bool(name == "decode" and lead and share and lead.value > 1 and 0.9 <= share.value <= 1)
        yield Target(f"{WORKLOADS[name].title}, over the faster peer", lead, bound, met_otherwise=at_the_limit)
    yield Target("Decode, as a share of memory bandwidth (from 0.9, any lead meets the decode target)", share, None)
    yield Target("Decode on 2 ranks, over 1 rank", speedup("layouts", "decode", "seamline-tp2", "seamline"), 0.9)
    yield Target("Decode on 8 ranks, over 1 rank", speedup("layouts", "decode", "seamline-tp8", "seamline"), 0.25)
    reduces = results.get("all-reduce")
    least = reduces and Figure(min(size["speedup"] for size in reduces["sizes"]), frozenset([reduces["run"]]))
    yield Target("All-reduce over Gloo's, at the worst size from 4 KB to 64 KB (needs no model)", least, 3)

    for engine, ranks in (("seamline", "1 rank"), ("seamline-tp2", "2 ranks")):
        for name in USUAL:
            kept = speedup("layouts", name, f"{engine}-exact", engine)
            yield Target(f"{WORKLOADS[name].title} on {ranks}, exact over default", kept, 0.9)

    for ours, theirs in (("int8", "Q8_0"), ("int4", "Q4_K_M")):
        pair = f"seamline-{ours}", f"llama.cpp-{theirs.lower()}"
        yield Target(f"Decode in {ours}, over llama.cpp's {theirs}", speedup("quantised", "decode", *pair), 1.2)

    def quality(field: str, ours: str, theirs: str) -> Figure | None:
        return _ratio(figure(field, "quality", f"seamline-{ours}"), figure(field, "quality", f"llama.cpp-{theirs}"))

    yield Target("KL divergence of int8, over that of Q8_0", quality("nats", "int8", "q8_0"), 1, at_most=True)
    # No K-quant divides SmolLM2's rows, so its Q4_K_M is mostly of 5 and 8 bits.
    int4_bound = None if model.name == "smollm2" else 0.9
    yield Target(
        "KL divergence of int4, over that of Q4_K_M", quality("nats", "int4", "q4_k_m"), int4_bound, at_most=True
    )
    yield Target("Bytes of int4, over those of Q4_K_M", quality("weight_bytes", "int4", "q4_k_m"), 1, at_most=True)
    for weights in GGUF_TYPES:
        loss = quality("nats", weights.lower(), weights.lower())
        yield Target(f"KL divergence on a {weights} file, over llama.cpp's", loss, 1, at_most=True)
    q8_0_cache = figure("nats", "quality", "llama.cpp-kv-q8_0") or figure("nats", "quality", "llama.cpp-k-q8_0")
    loss = _ratio(figure("nats", "quality", "seamline-kv-int8"), q8_0_cache)
    yield Target("KL divergence of an int8 cache, over that of a Q8_0 cache", loss, 1, at_most=True)

    for name in LARGE:
        title = WORKLOADS[name].title
        yield Target(f"{title}, over llama.cpp", speedup("large", name, "seamline", "llama.cpp"), 1)
        growth = _growth(model, name, results)
        yield Target(f"{title}, time for each multiply-add, over a tenth the size", growth, 1.2, at_most=True)

    alone, *busy = sharing.NEIGHBOURS
    for engine, core in product(sharing.ENGINES, busy):
        kept = _ratio(*(figure("tokens_per_s", "neighbour", neighbour, engine) for neighbour in (core, alone)))
        bound = 0.45 if engine.startswith("seamline") else None
        yield Target(f"Decode of {engine} beside a busy process on {core}, over its idle speed", kept, bound)
    for blocker in sharing.BLOCKERS:
        steps = figure("steps", "overtaking", blocker)
        yield Target(f"Steps for {sharing.SHORT.title} behind {blocker}", steps, 10, at_most=True)

    wait = _ratio(figure("first_token_s", "start"), figure("import_torch_s", "start"))
    yield Target("Start to first token, over `import torch`", wait, 3, at_most=True)
    for engine in footprint.ENGINES:
        used = _ratio(figure("pss_bytes", "footprint", engine), figure("allowed_bytes", "footprint", engine))
        yield Target(f"Peak PSS of {engine}, over its allowance", used, 1, at_most=True)
    idle = [found for engine in footprint.ENGINES if (found := figure("idle", "footprint", engine))]
    busiest = max(idle, key=lambda found: found.value, default=None)
    yield Target("Share of a core while idle, on the busiest layout", busiest, 0.01, at_most=True)


def _ratio(top: Figure | None, bottom: Figure | None) -> Figure | None:
    return Figure(top.value / bottom.value, top.runs | bottom.runs) if top and bottom else None


def _bandwidth_share(model: Model, decode: Figure | None, bandwidth: Figure | None) -> Figure | None:
    if not (decode and bandwidth):
        return None
    workload = WORKLOADS["decode"]
    step_bytes = model.bytes_per_decode_step(workload.prompt_tokens + workload.new_tokens // 2)
    return _ratio(decode, Figure(bandwidth.value / step_bytes, bandwidth.runs))


def _growth(model: Model, name: str, results: Results) -> Figure | None:
    def seconds(heat: str, workload: str) -> Figure | None:
        record = results.get(heat, model.name, workload, "seamline")
        if not record:
            return None
        spent = median(Timing(**run).total_s for run in record["timings"])
        return Figure(spent / model.multiply_adds(WORKLOADS[workload]), frozenset([record["run"]]))

    return _ratio(seconds("large", name), seconds("peers", WORKLOADS[name].grown_from))
