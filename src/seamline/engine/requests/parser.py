"""Turns a caller's arguments into requests, or refuses them all. Nothing that passes here can harm the loop."""

import hashlib
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from seamline import values
from seamline.engine.preparation.deployment import Deployment
from seamline.engine.requests.detokenizer import Detokenizer, TextRules
from seamline.engine.requests.grammar import GrammarCache
from seamline.engine.requests.image_inputs import ImageInputs, MeasuredImages
from seamline.engine.requests.prompt_images import PromptImages
from seamline.engine.requests.request import HiddenStates, Logprobs, Request
from seamline.engine.requests.sampling_params import SamplingParams
from seamline.engine.requests.tokenizer import Tokenizer
from seamline.engine.settings import adapter_paths
from seamline.errors import ContextLengthError, InputError
from seamline.executor.descriptor import FINAL
from seamline.kernels.operands import PAGE_TOKENS
from seamline.values import one_of

OPTIONS = (
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "return_text_in_logprobs"),
    *("return_hidden_states", "lora_path", "image_data", "add_special_tokens"),
)
MOST_HIDDEN_NUMBERS = 1 << 28  # for one prompt; as Python floats they take 8 GiB
MOST_FEATURE_BYTES = 8 << 30  # of the images of one call, which are all encoded before it is queued
CONTINUATION = TextRules()  # of a raw prompt


class RequestParser:
    def __init__(
        self, deployment: Deployment, tokenizer: Tokenizer, image_inputs: ImageInputs, check: Callable[[], None]
    ) -> None:
        """`check` raises once the engine has stopped, which ends a long batch early."""
        decoder, settings, sizes = deployment.decoder, deployment.job.settings, deployment.job.sizes
        self._tokenizer, self._image_inputs, self._check = tokenizer, image_inputs, check
        self._vocabulary, self._layers, self._hidden = decoder.vocabulary, decoder.layers, decoder.tapped
        self._context, self._cache_tokens = sizes.context, sizes.pages * PAGE_TOKENS
        self._adapters = list(adapter_paths(settings))
        self.context = min(self._context, self._cache_tokens)  # of prompt and completion: so many tokens always fit
        eos_ids = deployment.config.eos_ids | tokenizer.eos_ids
        self._eos_ids = frozenset(token for token in eos_ids if 0 <= token < decoder.vocabulary)
        self._seeds = random.Random(settings.random_seed)
        self.grammars = GrammarCache(tokenizer, decoder.vocabulary, self._eos_ids)

    def requests(
        self,
        prompt: object = None,
        sampling_params: object = None,
        input_ids: object = None,
        text_rules: TextRules = CONTINUATION,
        /,
        **options: object,
    ) -> list[Request]:
        """`n` requests for each prompt, in order. The sampling and each option may be a list with one value a prompt.

        `text_rules` is for a chat to say how its answer is read. The sampling keys fill in the rest.
        """
        _refuse_unknown(options)
        if (prompt is None) == (input_ids is None):
            raise InputError(
                "Give either prompt or input_ids." if prompt is None else "Give prompt or input_ids, not both."
            )
        many = is_batch(prompt, input_ids)
        given: Any = values.array_to_list(input_ids) if prompt is None else prompt
        prompts = given if many else [given]
        samplings = _for_each("sampling_params", sampling_params, len(prompts))
        columns = {name: _column(name, options.get(name), len(prompts), many) for name in OPTIONS}

        requests, pictured = [], []
        parsed: dict[int, SamplingParams] = {}  # by identity: prompts often share one dict, which can be large
        for index, one in enumerate(prompts):
            self._check()
            with values.error_prefix(f"Prompt {index}" if many else None):
                own = {name: column[index] for name, column in columns.items()}
                tokens = self._tokens(one, own["add_special_tokens"], is_text=prompt is not None)
                sampling = samplings[index]
                if id(sampling) not in parsed:
                    parsed[id(sampling)] = SamplingParams.parse(sampling, self._vocabulary)
                measured = self._glance(tokens, own["image_data"])
                samples = self._samples(measured.tokens if measured else tokens, parsed[id(sampling)], own, text_rules)
            requests += samples
            pictured += [(index, measured, samples)] if measured else []

        if (size := sum(measured.feature_bytes for _, measured, _ in pictured)) > MOST_FEATURE_BYTES:
            raise InputError(
                f"Its images' features take {size / 2**30:.1f} GiB, and a call's limit is {MOST_FEATURE_BYTES >> 30}. "
                "Send fewer at once, or lower --max-image-tokens."
            )
        for index, measured, samples in pictured:
            with values.error_prefix(f"Prompt {index}" if many else None):
                pictures = PromptImages(measured.encode())
            for request in samples:
                request.pictures = pictures
        return requests

    def _tokens(self, prompt: object, add_special_tokens: object, *, is_text: bool) -> list[int]:
        adds = add_special_tokens is None or values.BOOLEAN.check("add_special_tokens", add_special_tokens)
        ids = (
            self._tokenizer.encode(values.unicode_text("prompt", prompt), add_special_tokens=adds)
            if is_text
            else prompt
        )
        tokens = values.token_ids("The prompt's ids" if is_text else "input_ids", ids, self._vocabulary)
        if not tokens or (is_text and not prompt):
            raise InputError("The prompt is empty. Give at least one token.")
        return tokens

    def _samples(
        self, tokens: list[int], params: SamplingParams, arguments: Mapping[str, object], text_rules: TextRules
    ) -> list[Request]:
        adapter = self._adapter(arguments["lora_path"])
        new_tokens = self._new_tokens(len(tokens), params)
        wanted = arguments["return_hidden_states"]
        taps = self._taps(wanted, params.n * (len(tokens) + new_tokens))
        logprobs = self._logprobs(len(tokens), arguments)
        if params.stop:
            self._tokenizer.require("Stop strings")
        ignores_eos = params.ignore_eos and not params.grammar  # nothing can follow a grammar's end
        stop_ids = params.stop_token_ids if ignores_eos else params.stop_token_ids | self._eos_ids
        has_no_text = all(map(self._tokenizer.is_special, tokens))  # such as a BOS alone
        text_rules = replace(
            text_rules,
            stops=params.stop,
            stop_ids=stop_ids,
            keep_stop=params.no_stop_trim,
            skip_special=params.skip_special_tokens,
            starts_text=text_rules.starts_text or (has_no_text and not params.grammar),
        )
        seed = self._seeds.getrandbits(64) if params.sampling_seed is None else params.sampling_seed % 2**64
        samples = [Request(tokens[:], params, new_tokens, _seed_of(seed, i), stop_ids) for i in range(params.n)]
        for request in samples:
            request.logprobs, request.adapter, request.text_rules = logprobs, adapter, text_rules
            if taps:
                request.hidden_states = HiddenStates(taps, listed=wanted is not True)
            if params.grammar:
                request.grammar_matcher = self.grammars.grammar_matcher(params.grammar)
            if params.stop:
                request.find_stop = Detokenizer(self._tokenizer, text_rules).add
        return samples

    def _adapter(self, name: object) -> int:
        if name is None:
            return 0
        if name not in self._adapters:
            wanted = one_of(map(repr, [*self._adapters, None])) if self._adapters else "--lora-paths to load adapters"
            raise values.invalid("lora_path", name, wanted)
        return 1 + self._adapters.index(name)

    def _glance(self, tokens: list[int], images: object) -> MeasuredImages | None:
        listed = list(images) if isinstance(images, (list, tuple)) else [] if images is None else [images]
        measured = self._image_inputs.see(tokens, listed, sys.maxsize) if listed else None
        if measured and len(measured.tokens) > self.context:
            raise ContextLengthError.beyond(
                self.context,
                f"The prompt comes to {len(measured.tokens)} tokens with its images, and only {self.context} fit. "
                "Send fewer or smaller images, lower --max-image-tokens, "
                "or raise --context-length and --max-total-tokens.",
            )
        return measured

    def _taps(self, wanted: object, tokens: int) -> tuple[int, ...]:
        name = "return_hidden_states"
        if isinstance(wanted, (list, tuple)) and wanted:
            taps = tuple(values.Integer(FINAL, self._layers).check(f"A layer in {name}", layer) for layer in wanted)
            if len(set(taps)) < len(taps):
                raise values.invalid(name, wanted, "each layer once")
        elif wanted is None or isinstance(wanted, bool):
            taps = (FINAL,) if wanted else ()
        else:
            raise values.invalid(name, wanted, "true, false or a list of layers")
        if (numbers := len(taps) * tokens * self._hidden) > MOST_HIDDEN_NUMBERS:
            raise InputError(
                f"{name} could come to {numbers:,} numbers, and the limit is {MOST_HIDDEN_NUMBERS:,}. "
                "Ask for fewer layers or tokens."
            )
        return taps

    def _new_tokens(self, prompt: int, params: SamplingParams) -> int:
        """A limit that the caller chose must fit. The default one shrinks to the room there is."""
        needed = max(params.min_new_tokens, 1) if params.max_new_tokens is None else params.max_new_tokens
        in_context = self._context - prompt
        in_cache = self._cache_tokens - prompt + 1  # the last token is never fed back
        if needed > in_context:
            room, limit, flag = in_context, f"the context of {self._context} tokens", "--context-length"
        elif max(needed, 1) > in_cache:
            room, limit, flag = in_cache, f"the cache of {self._cache_tokens} tokens", "--max-total-tokens"
        elif params.max_new_tokens is None:
            return int(min(max(params.default_new_tokens, needed), in_context, in_cache))
        else:
            return needed
        remedy = f"Lower max_new_tokens to {room}, shorten" if room > 0 else "Shorten"
        raise ContextLengthError.beyond(
            self.context,
            f"A prompt of {prompt} tokens and {needed} new ones cannot fit {limit}. "
            f"{remedy} the prompt, or raise {flag}.",
        )

    def _logprobs(self, prompt: int, arguments: Mapping[str, object]) -> Logprobs | None:
        """The other arguments imply `return_logprob`. If it is false, it wins: lm-eval sends both."""

        def given(name: str, default: object) -> tuple[str, object]:
            return name, default if arguments[name] is None else arguments[name]

        start = values.Integer(-1, prompt).check(*given("logprob_start_len", -1))
        top = values.Integer(0, self._vocabulary).check(*given("top_logprobs_num", 0))
        with_text = values.BOOLEAN.check(*given("return_text_in_logprobs", False))
        if not values.BOOLEAN.check(*given("return_logprob", start >= 0 or top > 0 or with_text)):
            return None
        if with_text:
            self._tokenizer.require("Texts in logprobs")
        return Logprobs(prompt if start == -1 else start, top, with_text)


def is_batch(prompt: object, input_ids: object) -> bool:
    if prompt is not None:
        if isinstance(prompt, (list, tuple)) and prompt and isinstance(prompt[0], int):
            raise InputError("prompt must be text. Pass token ids as input_ids.")
        return isinstance(prompt, (list, tuple)) and len(prompt) > 0
    ids = values.array_to_list(input_ids)
    return (
        isinstance(ids, (list, tuple))
        and len(ids) > 0
        and isinstance(values.array_to_list(ids[0]), (list, tuple, range))
    )


def _refuse_unknown(options: Mapping[str, object]) -> None:
    for name in options:
        if name not in OPTIONS:
            raise InputError(
                f"There is no argument {name}. Sampling keys go in sampling_params; "
                f"the others are {', '.join(OPTIONS)}."
            )


def _column(name: str, value: object, prompts: int, many: bool) -> list[object]:
    """A list has one value for each prompt, unless it is one prompt's images, or the layers of all."""
    if isinstance(value, (list, tuple)):
        layers = name == "return_hidden_states" and all(type(item) is int for item in value)
        images = name == "image_data" and not (many and value)
        if layers or images:
            return [value] * prompts
    return _for_each(name, value, prompts)


def _for_each(name: str, value: object, prompts: int) -> list[object]:
    if not isinstance(value, (list, tuple)):
        return [value] * prompts
    if len(value) != prompts:
        raise InputError(f"{name} has {len(value)} entries for {prompts} prompts. Give one for each, or one for all.")
    return list(value)


def _seed_of(seed: int, sample: int) -> int:
    """The first sample keeps the seed. The others' are hashed, to share no stream with a neighbouring seed."""
    if sample == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed}/{sample}".encode(), digest_size=8).digest(), "little")
