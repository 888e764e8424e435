"""The requests' fields and their types. The engine's intake has the last word on their values."""

import difflib
import reprlib
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

MOST_CHOICES = 128  # `n`, as at OpenAI
MOST_TOP_LOGPROBS = 128
MOST_TOOLS = 128

_NOTHING: list[Any] = [None, False, "", [], {}]

T = TypeVar("T")
Json = dict[str, Any]
List = Annotated[list[T], Field(fail_fast=True)]  # or a million wrong items would each get a complaint


def _described(wanted: str) -> WrapValidator:
    """One complaint for a union, where pydantic would make one for each member."""

    def validate(value: object, inner: ValidatorFunctionWrapHandler) -> Any:
        try:
            return inner(value)
        except ValidationError:
            raise ValueError(f"It cannot be {reprlib.repr(value)}. Use {wanted}") from None

    return WrapValidator(validate)


_Adapters = Annotated[str | List[str | None] | None, _described("an adapter's name, or a name or null for each prompt")]


class _Data(BaseModel):
    """Clients send replies back as messages, with whatever fields their libraries added. Those are passed over."""

    model_config = ConfigDict(strict=True)


class _Settings(_Data):
    """An unknown setting is refused, unless it asks for nothing. A null one takes its default."""

    model_config = ConfigDict(json_schema_extra={"additionalProperties": {"enum": _NOTHING}})

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name: field for name, field in cls.model_fields.items()}
        for name, value in given.items():
            if name not in known and not any(value == empty and type(value) is type(empty) for empty in _NOTHING):
                close = difflib.get_close_matches(name[:100], known, 1, cutoff=0.8)
                hint = f"Did you mean {close[0]}?" if close else "Leave it out"
                raise ValueError(f"Seamline does not support the field {reprlib.repr(name)}. {hint}")
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(_Settings):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(_Settings):
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="The schema is always enforced.")


class ResponseFormat(_Settings):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and (self.json_schema is None or self.json_schema.schema_ is None):
            raise ValueError('The type json_schema needs "json_schema": {"schema": {...}}')
        return self


class Sampled(_Settings):
    """What completions and chats share."""

    model: str | None = Field(None, description="An adapter, as `name` or `base:name`. Any other name is the model's.")
    max_tokens: int | None = Field(None, ge=0)
    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Json | None = Field(None, description="From token ids to numbers.")
    seed: int | None = None
    stop: Annotated[str | List[str] | None, _described("a string or a list of strings")] = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, description="Has no effect.")

    # SGLang's additions.
    rid: Any = Field(None, description="Has no effect.")
    lora_path: _Adapters = None
    top_k: int | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    stop_token_ids: List[int] | None = None
    no_stop_trim: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    json_schema: Annotated[str | Json | None, _described("a schema, as an object or as JSON text")] = None
    regex: str | None = None


class CompletionRequest(Sampled):
    prompt: Annotated[
        str | List[str] | List[int] | List[List[int]],
        _described("a string, a list of token ids, or a list of either"),
        Field(examples=["The capital of France is"], json_schema_extra={"minLength": 1, "minItems": 1}),
    ]
    echo: bool | None = None
    logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)
    best_of: int | None = Field(None, description="Must equal n.")

    @model_validator(mode="after")
    def _keeps_every_sample(self) -> Self:
        if self.best_of not in (None, self.n or 1):
            raise ValueError("Seamline does not support a best_of other than n. Ask for n choices with logprobs")
        return self


class TextPart(_Data):
    type: Literal["text"]
    text: str


class ImageUrl(_Data):
    url: str = Field(description="A data URL, or bare base64. No other URL is fetched.")
    detail: str | None = Field(None, description="Has no effect.")


class ImagePart(_Data):
    type: Literal["image_url"]
    image_url: ImageUrl | str = Field(exclude=True)  # it is not among a prompt's characters

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class CalledFunction(_Data):
    name: str
    arguments: Annotated[str | Json, _described("a JSON object, or its text")] = "{}"


class ToolCall(_Data):
    id: str | None = None
    function: CalledFunction


class Message(_Data):
    model_config = ConfigDict(
        json_schema_extra={
            "anyOf": [
                {"required": ["content"], "properties": {"content": {"type": ["string", "array"]}}},
                {"properties": {"role": {"const": "assistant"}}},
            ]
        }
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | List[TextPart | ImagePart] | None,
        _described('a string, or parts of the types "text" and "image_url": audio, video and files are absent'),
    ] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content")
        return self

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if isinstance(part, TextPart))
        return self.content or ""

    @property
    def images(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else []
        return [part.url for part in parts if isinstance(part, ImagePart)]


class Function(_Data):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = Field(None, description="The parameters are enforced when tool_choice forces a call.")


class Tool(_Data):
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(Sampled):
    messages: List[Message] = Field(min_length=1, examples=[[{"role": "user", "content": "Why is the sky blue?"}]])
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)
    tools: List[Tool] | None = Field(None, max_length=MOST_TOOLS)
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Tool | None,
        _described('"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'),
    ] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = Field(None, description="Goes to the chat template.")
    metadata: Json | None = Field(None, description="Has no effect.")
    prompt_cache_key: str | None = Field(None, description="Has no effect: every prefix is cached.")
    safety_identifier: str | None = Field(None, description="Has no effect.")
    service_tier: str | None = Field(None, description="Has no effect.")
    store: bool | None = Field(None, description="Has no effect: nothing is stored.")
    modalities: List[Literal["text"]] | None = None

    # SGLang's additions.
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = Field(None, description="Has no effect: reasoning is always streamed.")

    @model_validator(mode="after")
    def _top_logprobs_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError('top_logprobs needs "logprobs": true')
        return self

    @property
    def images(self) -> list[str]:
        return [image for message in self.messages for image in message.images]


_Flags = Annotated[bool | List[bool] | None, _described("true or false, or a list with one for each prompt")]
_Counts = Annotated[int | List[int] | None, _described("a whole number, or a list with one for each prompt")]


class GenerateRequest(_Settings):
    """The arguments of `Engine.generate`, with `text` for its `prompt`."""

    text: Annotated[str | List[str] | None, _described("a string or a list of strings"), Field(examples=["Hi"])] = None
    input_ids: Annotated[List[int] | List[List[int]] | None, _described("token ids, or a list of such lists")] = None
    sampling_params: Annotated[Json | List[Json] | None, _described("an object, or one for each prompt")] = None
    stream: bool | None = None
    return_logprob: _Flags = None
    logprob_start_len: _Counts = None
    top_logprobs_num: _Counts = None
    return_text_in_logprobs: _Flags = None
    rid: Any = Field(default=None, description="Has no effect.")
    lora_path: _Adapters = None
    image_data: Annotated[
        str | List[str | List[str] | None] | None,
        _described("a data URL or base64, or a list of a prompt's images, or for a batch an entry for each prompt"),
    ] = None
    return_hidden_states: Annotated[
        bool | List[int] | List[bool | List[int] | None] | None,
        _described("true, or a list of layers, or either for each prompt"),
    ] = None
