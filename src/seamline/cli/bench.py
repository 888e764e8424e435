"""`seamline bench`: time to first token, decode speed, throughput and peak memory, on random prompts."""

import argparse
import json
import random
import time
from collections.abc import Callable
from statistics import median

from seamline import values
from seamline.cli.options import add_engine_arguments, flags_from, model_from
from seamline.cli.peak_memory import PeakMemory
from seamline.engine.engine import Engine
from seamline.engine.progress import progress_bar
from seamline.errors import EngineError
from seamline.flags import spelled

_SIZES = {  # each with its default and its least
    "input_len": (128, 1, "Tokens in each prompt."),
    "output_len": (64, 2, "Tokens generated for each."),
    "concurrency": (16, 1, "Requests at once, for the throughput."),
    "rounds": (3, 1, "Timed rounds, after one to warm up. Their medians are reported."),
}
_MOST = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, (default, _, doc) in _SIZES.items():
        parser.add_argument(spelled(name), type=int, default=default, metavar="N", help=f"{doc} Default: {default}.")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    sizes = {
        name: values.Integer(at[1], _MOST).check(spelled(name), getattr(args, name)) for name, at in _SIZES.items()
    }
    memory, start = PeakMemory(), time.perf_counter()
    with memory.watching():
        engine = Engine(model_from(args), **flags_from(args))
    load_s = time.perf_counter() - start

    with engine, progress_bar("Measuring") as report:
        time_round = _timer(engine, args.input_len, args.output_len, args.concurrency)
        report(0)
        with memory.watching():  # reading it takes time, so no timed round is watched
            time_round()
        rounds = []
        for done in range(1, args.rounds + 1):
            report(done, args.rounds + 1)
            rounds.append(time_round())
    figures = {name: median(each[name] for each in rounds) for name in rounds[0]}

    if args.json:
        print(json.dumps(sizes | {"load_s": load_s} | figures | {"peak_memory_bytes": memory.bytes}))
    else:
        print(f"Prompts of {args.input_len} tokens, {args.output_len} new ones each; medians of {args.rounds} rounds.")
        print(f"load                 {load_s:10.2f} s")
        print(f"time to first token  {figures['ttft_ms']:10.1f} ms, one request")
        print(f"decode               {figures['decode_tokens_per_s']:10.1f} tokens/s, one request")
        print(
            f"throughput           {figures['throughput_tokens_per_s']:10.1f} new tokens/s, {args.concurrency} at once"
        )
        print(f"peak memory          {memory.bytes / 1e6:10.0f} MB, proportional, over all processes")
    return 0


def _timer(engine: Engine, input_len: int, output_len: int, concurrency: int) -> Callable[[], dict[str, float]]:
    rng, vocabulary = random.Random(0), range(engine.deployment.decoder.vocabulary)
    sampling = {"temperature": 0, "max_new_tokens": output_len, "ignore_eos": True}

    def arrivals(requests: int) -> list[float]:
        """The seconds until each token. No prefix is cached."""
        prompts = [rng.choices(vocabulary, k=input_len) for _ in range(requests)]
        engine.flush_cache()
        start, seconds = time.perf_counter(), []
        for result in engine.generate(input_ids=prompts, sampling_params=sampling, stream=True):
            seconds.append(time.perf_counter() - start)
            if (finish := result["meta_info"]["finish_reason"]) and finish["type"] == "abort":
                raise EngineError(finish["message"])
        return seconds

    def time_round() -> dict[str, float]:
        alone, together = arrivals(1), arrivals(concurrency)
        return {
            "ttft_ms": 1000 * alone[0],
            "decode_tokens_per_s": (len(alone) - 1) / (alone[-1] - alone[0]),
            "throughput_tokens_per_s": len(together) / together[-1],
        }

    return time_round
