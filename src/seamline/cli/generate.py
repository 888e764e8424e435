"""`seamline generate`: streams one completion, or completes a file of prompts."""

import argparse
import io
import json
import logging
import sys
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from seamline.cli.follower import follow_unless_first
from seamline.cli.options import add_engine_arguments, flags_from, model_from, number_or_word
from seamline.cli.prompts import Defaults, Record, count_lines, read_lines, requests_for
from seamline.engine.engine import Engine
from seamline.engine.progress import progress_bar
from seamline.engine.requests.request import Request
from seamline.engine.requests.sampling_params import DEFAULT_NEW_TOKENS, SamplingParams
from seamline.errors import EngineError, InputError
from seamline.flags import spelled

logger = logging.getLogger("seamline")

_SAMPLING: dict[str, dict[str, Any]] = {
    "max_new_tokens": {"type": int, "help": f"Default: {DEFAULT_NEW_TOKENS}, or as many as fit."},
    "min_new_tokens": {"type": int, "help": "No stop id is chosen before this many tokens."},
    "temperature": {"type": float, "help": "0 is greedy. Default: 1."},
    "top_k": {"type": int, "help": "Keep the N likeliest tokens."},
    "top_p": {"type": float, "help": "Keep the fewest tokens whose chances add up to N."},
    "min_p": {"type": float, "help": "Keep the tokens at least N times as likely as the best."},
    "frequency_penalty": {"type": float, "help": "Taken off a token's logit for each time it was generated."},
    "presence_penalty": {"type": float, "help": "Taken off a token's logit once it has been generated."},
    "repetition_penalty": {"type": float, "help": "Shrinks the logits of tokens in the prompt or the output by this."},
    "sampling_seed": {"type": int, "help": "The same seed gives the same text."},
    "n": {"type": int, "help": "Completions for each prompt."},
    "stop": {"action": "append", "metavar": "TEXT", "help": "End before this text. May be repeated."},
    "stop_token_ids": {"type": number_or_word, "nargs": "+", "metavar": "ID", "help": "End on any of these tokens."},
    "ignore_eos": {"action": "store_const", "const": True, "help": "Go on past the model's end-of-text tokens."},
    "json_schema": {"metavar": "JSON", "help": "Write only JSON that fits this schema."},
    "regex": {"metavar": "PATTERN", "help": "Write only text that matches this regular expression."},
    "lark": {"metavar": "GRAMMAR", "help": "Write only text that fits this grammar, in llguidance's Lark dialect."},
}
_ANY_VOCABULARY = 2**31
WAITING_REQUESTS = 64  # of a prompts file, beyond those that can run, so that a free place is taken at once
# A terminal would obey the control characters in a model's text.
_VISIBLE = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="The text to complete.")
    source.add_argument("--input-ids", type=number_or_word, nargs="+", metavar="ID", help="The prompt as token ids.")
    source.add_argument(
        "--prompts-file",
        type=Path,
        metavar="FILE",
        help="One prompt a line, as plain text or JSON Lines. Results are JSON Lines, written as they finish.",
    )
    parser.add_argument("--chat", action="store_true", help="Send each text as a user's turn in the chat template.")
    parser.add_argument("--system", metavar="TEXT", help="A system message before that turn. Implies --chat.")
    sampling = parser.add_argument_group("sampling")
    for name, form in _SAMPLING.items():
        sampling.add_argument(spelled(name), **dict(form, metavar=form.get("metavar", "N")))
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """All that can be refused without the model is refused before it loads."""
    sampling = {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None}
    SamplingParams.parse(sampling, _ANY_VOCABULARY)
    defaults = Defaults(sampling, args.chat or args.system is not None, args.system)
    if defaults.chat and args.input_ids:
        raise InputError("--chat needs text, and --input-ids gives token ids. Use --prompt.")
    follow_unless_first(args)
    if args.prompts_file:
        total, lines = count_lines(args.prompts_file), read_lines(args.prompts_file)
        with Engine(model_from(args), **flags_from(args)) as engine:
            return _complete_file(engine, args.prompts_file, lines, total, defaults)

    with Engine.starting(model_from(args), **flags_from(args)) as engine:
        requests = requests_for({"prompt": args.prompt, "input_ids": args.input_ids}, defaults, engine)
    with engine:
        if args.json:
            results = sorted(engine.run(requests), key=lambda result: result.pop("index"))
            print(json.dumps(results if len(results) > 1 else results[0]))
        else:
            _stream(engine, requests)
    for request in requests:
        assert request.finish
        if request.finish["type"] == "abort":
            raise EngineError(request.finish["message"])
        if request.finish["type"] == "length" and args.max_new_tokens is None and not args.json:
            logger.warning("The text ends at the limit of %d tokens. See --max-new-tokens.", request.max_new_tokens)
    return 0


def _stream(engine: Engine, requests: list[Request]) -> None:
    """One completion after another, with a blank line between them. A model with no tokenizer gives ids."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    escapes = _VISIBLE if sys.stdout.isatty() else {}
    for number, request in enumerate(requests):
        print(end="\n" if number else "")
        for step, result in enumerate(engine.run([request], stream=True, incremental=True)):
            ids = "".join(f" {token}" for token in result["output_ids"])
            text = result["text"] if engine.tokenizer.usable else ids if step else ids.lstrip()
            print(text.translate(escapes), end="", flush=True)
        print(flush=True)


def _complete_file(
    engine: Engine, path: Path, lines: Iterable[tuple[int, Record | InputError]], total: int | None, defaults: Defaults
) -> int:
    """A bad line is reported with its number, and the rest run. Only as many are held as keep the engine busy."""
    status = done = 0
    labels: dict[int, dict[str, Any]] = {}  # of the open requests, by their index in the run

    def requests() -> Iterator[Request]:
        nonlocal status, done
        indices = count()
        for number, record in lines:
            try:
                if isinstance(record, InputError):
                    raise record
                samples = requests_for(record, defaults, engine)
            except InputError as error:
                logger.error("%s, line %d: %s", path, number, error)
                status, done = 2, done + 1
                continue
            label = {"line": number} | ({"id": record["id"]} if "id" in record else {})
            for index, request in enumerate(samples):
                labels[next(indices)] = label | {"index": index}
                yield request

    job = engine.deployment.job
    running = job.sizes.running * job.settings.layout.attn_dp_size * job.settings.layout.dp_size
    with progress_bar("Generating") as report:
        report(0, total or 1)
        for result in engine.run(requests(), most_open=running + WAITING_REQUESTS):
            label, finish = labels.pop(result.pop("index")), result["meta_info"]["finish_reason"]
            print(json.dumps(label | result), flush=True)
            if finish["type"] == "abort":
                logger.error("%s, line %d: %s", path, label["line"], finish["message"])
                status = status or 1
            done += label["index"] == 0
            report(done, total or done + len(labels))
    return status
