"""The Prometheus metrics. Those that SGLang also has keep its names, so that its dashboards carry over."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from seamline.engine.engine import Engine
from seamline.engine.requests.request import Request
from seamline.kernels.operands import PAGE_TOKENS

LABEL = "model_name"
SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)]


class Metrics:
    def __init__(self, engine: Engine, model_name: str) -> None:
        self._registry = registry = CollectorRegistry()
        self._model_name = model_name
        ProcessCollector(registry=registry)
        registry.register(_EngineStats(engine, model_name))

        def counter(name: str, doc: str) -> Counter:
            return Counter(name, doc, [LABEL], registry=registry).labels(model_name)

        def seconds(name: str, doc: str) -> Histogram:
            return Histogram(name, doc, [LABEL], registry=registry, buckets=SECONDS).labels(model_name)

        self._completions = counter("sglang:num_requests", "Completions that ended, in any way.")
        self._aborted = counter("sglang:num_aborted_requests", "Completions that failed or were cancelled.")
        self._prompt_tokens = counter("sglang:prompt_tokens", "Prompt tokens, cached or not.")
        self._cached_tokens = counter("sglang:cached_tokens", "Prompt tokens that the prefix cache held.")
        self._new_tokens = counter("sglang:generation_tokens", "Generated tokens.")
        self._to_first = seconds("sglang:time_to_first_token_seconds", "From a request's arrival to its first token.")
        self._per_token = seconds("sglang:inter_token_latency_seconds", "A completion's mean time between tokens.")
        self._to_last = seconds("sglang:e2e_request_latency_seconds", "From a request's arrival to its last token.")
        self._responses = Counter(
            "sglang:http_responses", "HTTP responses.", [LABEL, "endpoint", "status_code"], registry=registry
        )

    def note_completions(self, requests: Sequence[Request], arrived_at: float) -> None:
        for request in requests:
            first, last, tokens = request.first_token_at, request.finished_at, request.completion_tokens
            self._completions.inc()
            if first is not None:
                self._prompt_tokens.inc(request.prompt_tokens)
                self._cached_tokens.inc(request.cached_tokens or 0)
                self._new_tokens.inc(tokens)
                self._to_first.observe(first - arrived_at)
            if first is None or last is None or request.finish is None or request.finish["type"] == "abort":
                self._aborted.inc()
                continue
            self._to_last.observe(last - arrived_at)
            if tokens > 1:
                self._per_token.observe((last - first) / (tokens - 1))

    def note_response(self, endpoint: str, status: int) -> None:
        self._responses.labels(self._model_name, endpoint, status).inc()

    def text(self) -> bytes:
        """Waits for the engine's present step to end."""
        return generate_latest(self._registry)


class _EngineStats(Collector):
    def __init__(self, engine: Engine, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        accepted, drafted, verified = stats.accepted_tokens, stats.drafted_tokens, stats.verify_steps
        length = 1 + accepted / verified if verified else 0
        for kind, name, value, doc in (
            (gauge, "sglang:num_queue_reqs", stats.waiting, "Completions that wait to run."),
            (gauge, "sglang:num_running_reqs", stats.running, "Completions that are running."),
            (gauge, "sglang:max_total_num_tokens", stats.pages * PAGE_TOKENS, "Tokens of cache, over all groups."),
            (gauge, "sglang:num_used_tokens", stats.leased_pages * PAGE_TOKENS, "Cache that running completions hold."),
            (gauge, "sglang:kv_evictable_tokens", stats.cached_pages * PAGE_TOKENS, "Cache kept only as prefixes."),
            (gauge, "sglang:token_usage", stats.leased_pages / stats.pages, "The share of the cache that is held."),
            (counter, "sglang:num_retracted_requests", stats.preemptions, "Preemptions for lack of cache."),
            (counter, "seamline:steps", stats.steps, "Steps that the ranks have run."),
            (counter, "sglang:spec_verify_calls", verified, "Drafts that were verified."),
            (counter, "seamline:spec_drafted_tokens", drafted, "Tokens in those drafts."),
            (counter, "seamline:spec_accepted_tokens", accepted, "Drafted tokens that were accepted."),
            (
                gauge,
                "sglang:spec_accept_length",
                length,
                "Tokens gained by verifying a draft: the mean since the start.",
            ),
            (gauge, "sglang:spec_accept_rate", accepted / max(drafted, 1), "Accepted over drafted, since the start."),
        ):
            family = kind(name, doc, labels=[LABEL])
            family.add_metric([self._model_name], value)
            yield family
        sent = counter("seamline:collective_bytes", "Bytes sent, by the plan.", labels=[LABEL, "collective"])
        for collective, count in stats.collective_bytes.items():
            sent.add_metric([self._model_name, collective], count)
        yield sent
