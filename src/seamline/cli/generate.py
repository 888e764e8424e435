"""`seamline generate`: streams one completion, or completes a file of prompts."""

import argparse
import io
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from seamline.cli.follower import follow_unless_first
from seamline.cli.help import add_examples, list_first
from seamline.cli.options import add_engine_arguments, flags_from, model_from, number_or_word
from seamline.cli.prompts import Defaults, Line, count_lines, read_lines, requests_for
from seamline.engine.api_types import RequestHandle, Result
from seamline.engine.engine import Engine
from seamline.engine.progress import progress_bar
from seamline.engine.requests.sampling_params import DEFAULT_NEW_TOKENS, SamplingParams
from seamline.errors import EngineError, InputError
from seamline.flags import flag_name

logger = logging.getLogger("seamline")

EXAMPLES = """
    # Stream the answer to a question.
    seamline generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt "Why is the sky blue?"

    # Hold the answer to a pattern, and choose its tokens greedily.
    seamline generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt "Is ice cold?" \\
        --regex "Yes|No" --temperature 0

    # Complete each line of a file, on two ranks.
    seamline generate HuggingFaceTB/SmolLM2-135M-Instruct --prompts-file prompts.txt --tp-size 2
"""
COMMON_FLAGS = (
    "--prompt",
    "--prompts-file",
    "--chat",
    "--system",
    "--max-new-tokens",
    "--temperature",
    "--tp-size",
    "--json",
)
WAITING_REQUESTS = 64  # of a prompts file, beyond those that can run, so that a free place is taken at once

_SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
    "max_new_tokens": {"type": int, "help": f"Most tokens to write. Default: {DEFAULT_NEW_TOKENS}, or as many as fit."},
    "min_new_tokens": {"type": int, "help": "No stop id is chosen before this many tokens."},
    "temperature": {"type": float, "help": "0 is greedy. Default: 1."},
    "top_k": {"type": int, "help": "Keep the N likeliest tokens."},
    "top_p": {"type": float, "help": "Keep the fewest tokens whose probabilities add up to N."},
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
_ANY_VOCAB_SIZE = 2**31  # for checking the flags before the model is known
# A terminal would obey the control characters in a model's text.
_CONTROL_CODES = (*range(0x20), *range(0x7F, 0xA0))
_TERMINAL_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROL_CODES if chr(code) not in "\n\t"}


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
    for name, keywords in _SAMPLING_FLAGS.items():
        sampling.add_argument(flag_name(name), **{"metavar": "N", **keywords})
    add_engine_arguments(parser)
    add_examples(parser, "MODEL (--prompt TEXT | --prompts-file FILE | --input-ids ID ...) [flags]", EXAMPLES)
    list_first(parser, COMMON_FLAGS)


def run(args: argparse.Namespace) -> int:
    """All that can be refused without the model is refused before it loads."""
    sampling = {name: getattr(args, name) for name in _SAMPLING_FLAGS if getattr(args, name) is not None}
    SamplingParams.parse(sampling, _ANY_VOCAB_SIZE)
    defaults = Defaults(sampling, chat=args.chat or args.system is not None, system=args.system)
    if defaults.chat and args.input_ids:
        raise InputError("--chat needs text, and --input-ids gives token ids. Use --prompt.")
    follow_unless_first(args)
    if not args.prompts_file:
        _complete_prompt(args, defaults)
        return 0

    num_lines = count_lines(args.prompts_file)
    lines = read_lines(args.prompts_file)
    with Engine(model_from(args), **flags_from(args)) as engine:
        return _FileCompletion(engine, args.prompts_file, defaults).run(lines, num_lines)


def _complete_prompt(args: argparse.Namespace, defaults: Defaults) -> None:
    with Engine.starting(model_from(args), **flags_from(args)) as engine:
        requests = requests_for({"prompt": args.prompt, "input_ids": args.input_ids}, defaults, engine)
    with engine:
        if args.json:
            _print_json(engine, requests)
        else:
            _print_streams(engine, requests)

    for request in requests:
        finish_reason = request.stats().finish_reason
        assert finish_reason
        if finish_reason["type"] == "abort":
            raise EngineError(finish_reason["message"])
        if finish_reason["type"] == "length" and args.max_new_tokens is None and not args.json:
            logger.warning("The text ends at the limit of %d tokens. See --max-new-tokens.", finish_reason["length"])


def _print_json(engine: Engine, requests: Sequence[RequestHandle]) -> None:
    by_index = {result.pop("index"): result for result in engine.run(requests)}
    results = [by_index[index] for index in range(len(requests))]
    print(json.dumps(results if len(results) > 1 else results[0]))


def _print_streams(engine: Engine, requests: Sequence[RequestHandle]) -> None:
    """One completion after another, with a blank line between them. A model with no tokenizer gives ids."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    escapes = _TERMINAL_ESCAPES if sys.stdout.isatty() else {}
    for index, request in enumerate(requests):
        if index > 0:
            print()
        separator = ""
        for result in engine.run([request], stream=True, incremental=True):
            if engine.info.has_tokenizer:
                print(result["text"].translate(escapes), end="", flush=True)
            elif result["output_ids"]:
                print(separator + " ".join(map(str, result["output_ids"])), end="", flush=True)
                separator = " "
        print(flush=True)


class _FileCompletion:
    """A bad line is reported with its number, and the rest run. Only as many are held as keep the engine busy."""

    def __init__(self, engine: Engine, path: Path, defaults: Defaults) -> None:
        self._engine = engine
        self._path = path
        self._defaults = defaults
        self._labels: dict[int, dict[str, Any]] = {}  # of the unfinished requests, by their index in the run
        self._num_lines_done = 0
        self._has_bad_line = False
        self._has_abort = False

    def run(self, lines: Iterable[Line], num_lines: int | None) -> int:
        """Prints each result as it finishes, and returns the exit status."""
        max_unfinished = self._engine.info.max_running_requests + WAITING_REQUESTS
        with progress_bar("Generating") as report:
            report(0, num_lines or 1)
            for result in self._engine.run(self._requests(lines), max_unfinished=max_unfinished):
                self._print_result(result)
                report(self._num_lines_done, num_lines or self._num_lines_done + len(self._labels))
        if self._has_bad_line:
            return 2
        return 1 if self._has_abort else 0

    def _requests(self, lines: Iterable[Line]) -> Iterator[RequestHandle]:
        run_index = 0
        for number, record in lines:
            try:
                if isinstance(record, InputError):
                    raise record
                requests = requests_for(record, self._defaults, self._engine)
            except InputError as error:
                logger.error("%s, line %d: %s", self._path, number, error)
                self._has_bad_line = True
                self._num_lines_done += 1
                continue
            label = {"line": number}
            if "id" in record:
                label["id"] = record["id"]
            for sample, request in enumerate(requests):
                self._labels[run_index] = label | {"index": sample}
                run_index += 1
                yield request

    def _print_result(self, result: Result) -> None:
        label = self._labels.pop(result.pop("index"))
        print(json.dumps(label | result), flush=True)
        finish_reason = result["meta_info"]["finish_reason"]
        if finish_reason["type"] == "abort":
            logger.error("%s, line %d: %s", self._path, label["line"], finish_reason["message"])
            self._has_abort = True
        if label["index"] == 0:
            self._num_lines_done += 1
