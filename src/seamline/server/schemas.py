"""The requests' fields and their types. Their ranges are the engine's, and those of `limits`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from seamline.server.fields import Content, Json, List, Settings, described
from seamline.server.messages import Message

MOST_TOOLS = 128

_Adapters = Annotated[str | List[str | None] | None, described("an adapter's name, or a name or null for each prompt")]


class StreamOptions(Settings):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = Field(default=None, description="Has no effect: no chunk is padded.")


class NamedSchema(Settings):
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="The schema is always enforced.")


class ResponseFormat(Settings):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and (self.json_schema is None or self.json_schema.schema_ is None):
            raise ValueError('The type json_schema needs "json_schema": {"schema": {...}}')
        if self.type == "text" and self.json_schema and self.json_schema.schema_ is not None:
            raise ValueError("A schema contradicts the type text. Use the type json_schema")
        return self


class Sampled(Settings):
    """What completions and chats share."""

    model: str | None = Field(None, description="An adapter, as `name` or `base:name`. Any other name is the model's.")
    max_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Json | None = Field(None, description="From token ids to numbers.")
    seed: int | None = None
    stop: Annotated[str | List[str] | None, described("a string or a list of strings")] = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, description="Has no effect.")

    # SGLang's, vLLM's and transformers' additions.
    rid: Any = Field(None, description="Has no effect.")
    lora_path: _Adapters = None
    top_k: int | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    stop_token_ids: List[int] | None = None
    no_stop_trim: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    json_schema: Annotated[str | Json | None, described("a schema, as an object or as JSON text")] = None
    regex: str | None = None
    add_special_tokens: bool | None = Field(None, description="Default: true for a text prompt, and false for a chat.")


class CompletionRequest(Sampled):
    prompt: Annotated[
        str | List[str] | List[int] | List[List[int]],
        described("a string, a list of token ids, or a list of either"),
        Field(examples=["The capital of France is"], json_schema_extra={"minLength": 1, "minItems": 1}),
    ]
    echo: bool | None = None
    logprobs: int | None = None
    best_of: int | None = Field(None, description="Must equal n, and so has no effect.")

    @model_validator(mode="after")
    def _keeps_every_sample(self) -> Self:
        if self.best_of not in (None, self.n or 1):
            raise ValueError("Seamline does not support a best_of other than n. Ask for n choices with logprobs")
        return self


class Function(Content):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = Field(None, description="Its arguments always fit its parameters, as a forced call's do.")


class Tool(Content):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Settings):
    mode: Literal["auto", "required"]
    tools: List[Tool] = Field(max_length=MOST_TOOLS)


class AllowedToolsChoice(Settings):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(Sampled):
    messages: List[Message] = Field(min_length=1, examples=[[{"role": "user", "content": "Why is the sky blue?"}]])
    max_completion_tokens: int | None = Field(None, description="Replaces max_tokens.")
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: List[Tool] | None = Field(None, max_length=MOST_TOOLS)
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Tool | AllowedToolsChoice | None,
        described('"auto", "none", "required", {"type": "function", "function": {"name": ...}} or allowed_tools'),
    ] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = Field(None, description='Goes to the chat template. "none" turns thinking off.')
    verbosity: str | None = Field(None, description="Goes to the chat template.")
    metadata: Json | None = Field(None, description="Has no effect.")
    prediction: Json | None = Field(None, description="Has no effect: it is only a hint for speed.")
    prompt_cache_key: str | None = Field(None, description="Has no effect: every prefix is cached.")
    prompt_cache_options: Json | None = Field(None, description="Has no effect: every prefix is cached.")
    prompt_cache_retention: str | None = Field(None, description="Has no effect: a prefix stays while there is room.")
    safety_identifier: str | None = Field(None, description="Has no effect.")
    service_tier: str | None = Field(None, description="Has no effect.")
    store: bool | None = Field(None, description="Has no effect: nothing is stored.")
    modalities: List[Literal["text"]] | None = Field(None, description="Has no effect: the answer is text.")

    # SGLang's, vLLM's and Qwen's additions.
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    enable_thinking: bool | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = Field(None, description="If false, a stream sends the reasoning in one piece.")
    include_reasoning: bool | None = Field(None, description="If false, the reply leaves the reasoning out.")

    @model_validator(mode="after")
    def _has_no_contradiction(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError('top_logprobs needs "logprobs": true')
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise ValueError("continue_final_message needs the last message to be the assistant's")
        if self.enable_thinking and self.reasoning_effort == "none":
            raise ValueError('enable_thinking and the reasoning_effort "none" cannot both hold')
        return self

    @property
    def images(self) -> list[str]:
        return [image for message in self.messages for image in message.images]

    @property
    def wants_thinking(self) -> bool | None:
        """None leaves it to the chat template, and so does a mere effort."""
        return False if self.reasoning_effort == "none" else self.enable_thinking

    @property
    def chosen_functions(self) -> list[str] | None:
        """Those to which `tool_choice` narrows the tools, if it does."""
        match self.tool_choice:
            case Tool(function=function):
                return [function.name]
            case AllowedToolsChoice(allowed_tools=allowed):
                return [tool.function.name for tool in allowed.tools]
        return [] if self.tool_choice == "none" else None

    @property
    def forces_call(self) -> bool:
        if isinstance(self.tool_choice, AllowedToolsChoice):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice == "required" or isinstance(self.tool_choice, Tool)

    @property
    def allows_several_calls(self) -> bool:
        return self.parallel_tool_calls is not False and not isinstance(self.tool_choice, Tool)


_Flags = Annotated[bool | List[bool] | None, described("true or false, or a list with one for each prompt")]
_Counts = Annotated[int | List[int] | None, described("a whole number, or a list with one for each prompt")]


class GenerateRequest(Settings):
    """The arguments of `Engine.generate`, with `text` for its `prompt`."""

    text: Annotated[str | List[str] | None, described("a string or a list of strings"), Field(examples=["Hi"])] = None
    input_ids: Annotated[List[int] | List[List[int]] | None, described("token ids, or a list of such lists")] = None
    sampling_params: Annotated[Json | List[Json] | None, described("an object, or one for each prompt")] = None
    stream: bool | None = None
    incremental_streaming_output: bool | None = Field(default=None, description="Each event holds only what is new.")
    add_special_tokens: _Flags = None
    return_logprob: _Flags = None
    logprob_start_len: _Counts = None
    top_logprobs_num: _Counts = None
    return_text_in_logprobs: _Flags = None
    rid: Any = Field(default=None, description="Has no effect.")
    lora_path: _Adapters = None
    image_data: Annotated[
        str | List[str | List[str] | None] | None,
        described("a data URL or base64, or a list of a prompt's images, or for a batch an entry for each prompt"),
    ] = None
    return_hidden_states: Annotated[
        bool | List[int] | List[bool | List[int] | None] | None,
        described("true, or a list of layers, or either for each prompt"),
    ] = None
