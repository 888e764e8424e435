"""The messages of a chat. The same rules hold for a request's body and for a line of a prompts file."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from seamline.errors import InputError
from seamline.server.schema_base import ContentModel, Json, List, describe_error, expects


class TextPart(ContentModel):
    type: Literal["text"]
    text: str


class RefusalPart(ContentModel):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class ImageUrl(ContentModel):
    keeps_other_keys: ClassVar[bool] = False

    url: str = Field(description="A data URL, or bare base64. No other URL is fetched.")
    detail: str | None = Field(None, description="Has no effect.")
    mime_type: str | None = Field(None, description="Has no effect: the image's own bytes give its format.")


class ImagePart(ContentModel):
    keeps_other_keys: ClassVar[bool] = False

    type: Literal["image_url"]
    image_url: ImageUrl | str
    detail: str | None = Field(None, description="Has no effect.")

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


ContentPart = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class CalledFunction(ContentModel):
    keeps_other_keys: ClassVar[bool] = False

    name: str
    arguments: Annotated[str | Json, expects("a JSON object, or its text")] = "{}"


class PastToolCall(ContentModel):
    id: str | None = None
    function: CalledFunction


class Message(ContentModel):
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
        str | List[ContentPart] | None,
        expects(
            'a string, or parts of the types "text" and "image_url". Seamline does not support audio, video or files',
            names_keys=True,
        ),
    ] = None
    name: str | None = None
    refusal: str | None = Field(None, description="Counts as the assistant's text.")
    reasoning_content: str | None = None
    tool_calls: List[PastToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        reasoning = self.reasoning_content or (self.model_extra or {}).get("reasoning")
        may_lack_content = self.role == "assistant" and (self.tool_calls or self.refusal or reasoning)
        if self.content is None and not may_lack_content:
            raise ValueError(f"A message of the role {self.role} needs content")
        return self

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            texts = [part.text for part in self.content if not isinstance(part, ImagePart)]
        else:
            texts = [self.content] if self.content else []
        if self.refusal:
            texts.append(self.refusal)
        return "\n".join(texts)

    @property
    def images(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else []
        return [part.url for part in parts if isinstance(part, ImagePart)]


class _Conversation(BaseModel):
    model_config = ConfigDict(strict=True)

    messages: List[Message] = Field(min_length=1)


def checked_messages(given: Any) -> list[Message]:
    """For messages that come in no request's body."""
    try:
        return _Conversation(messages=given).messages
    except ValidationError as invalid:
        error = invalid.errors()[0]
        message, _ = describe_error(error, error["loc"])
        raise InputError(message) from None
