"""The OpenAI requests that the server can answer rightly. Any other field or value is refused by name."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Stop = Annotated[str, Field(min_length=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool = False


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class TextFormat(_Strict):
    type: Literal["text"]


class Message(BaseModel):
    """Its other keys, such as a name or tool calls, are for the chat template."""

    model_config = ConfigDict(extra="allow")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None

    def for_template(self) -> dict[str, object]:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": text}


class Request(_Strict):
    """A field that is null or missing takes the checkpoint's default."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Stop | list[Stop] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    reasoning: Literal["latent", "explicit", "auto"] | None = None
    chunk_threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    # Clients send these at their defaults, or only for their own records.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    user: str | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class CompletionRequest(Request):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)] | list[int]
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None
    logprobs: None = None  # type: ignore[assignment]


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    response_format: TextFormat | None = None

    @model_validator(mode="after")
    def check(self) -> Self:
        if self.messages[-1].role == "assistant":
            raise ValueError("a prefilled reply cannot be continued; end the chat with a user message")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self
