"""The OpenAI requests that the server can answer rightly. Any other field or value is refused by name."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MOST_CHOICES, MOST_STOPS, LONGEST_STOP, MOST_LOGPROBS, MOST_TOOLS = 16, 16, 256, 20, 128
# These are for a provider's records, billing or caches, and cannot change a reply.
IGNORED = {"user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "service_tier"}
IGNORED |= {"prediction", "include_obfuscation"}
# The values at which a field that is not supported asks for nothing.
DEFAULTS = {"store": False, "echo": False, "best_of": 1, "suffix": "", "modalities": ["text"], "functions": []}

Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Logprobs = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
# Any JSON Schema.
Schema = dict[str, Any]


class _Strict(BaseModel):
    """A field that is null counts as missing."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_what_asks_for_nothing(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if name not in IGNORED and value not in (None, DEFAULTS.get(name))
        }


class StreamOptions(_Strict):
    include_usage: bool = False


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class JsonSchema(_Strict):
    name: str = ""
    description: str = ""
    schema_: Schema = Field({}, alias="schema")
    # A schema is enforced either way.
    strict: bool = False


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class FunctionTool(_Strict):
    type: Literal["function"]
    # As it was sent, since a chat template prints its keys in their order.
    function: Schema

    @model_validator(mode="after")
    def check(self) -> Self:
        if not (isinstance(self.function.get("name"), str) and isinstance(self.function.get("parameters") or {}, dict)):
            raise ValueError("a function needs a name, and its parameters must be a JSON schema")
        return self


class Called(BaseModel):
    name: str
    arguments: Schema

    @field_validator("arguments", mode="before")
    @classmethod
    def parse(cls, given: object) -> object:
        """Chat templates take them as a dict."""
        return json.loads(given or "{}") if isinstance(given, str) else given


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called


class Message(BaseModel):
    """Its other keys, such as a name, are for the chat template."""

    model_config = ConfigDict(extra="allow")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    tool_calls: list[ToolCall] | None = None

    def for_template(self) -> dict[str, object]:
        """As in training, an earlier turn has no reasoning."""
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""
        role, unused = "system" if self.role == "developer" else self.role, {"reasoning", "reasoning_content"}
        unused |= set() if self.tool_calls else {"tool_calls"}
        return self.model_dump(exclude_none=True, exclude=unused) | {"role": role, "content": text}


class Request(_Strict):
    """A field that is missing takes the checkpoint's default."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: Annotated[list[Stop], Field(max_length=MOST_STOPS)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    reasoning: Literal["latent", "explicit", "auto"] | None = None
    chunk_threshold: Share | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def as_list(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given

    @property
    def likeliest(self) -> int | None:
        """How many rivals each token's log-probability comes with; None if none is asked for."""
        raise NotImplementedError


class CompletionRequest(Request):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)] | list[int]
    logprobs: Literal[False] | Logprobs | None = Field(None, union_mode="smart")

    @property
    def likeliest(self) -> int | None:
        return None if self.logprobs is False else self.logprobs


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: Annotated[list[FunctionTool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Logprobs = 0

    @model_validator(mode="after")
    def check(self) -> Self:
        if self.messages[-1].role == "assistant":
            raise ValueError("a prefilled reply cannot be continued; end the chat with a user message")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.must_call and not self.callable:
            raise ValueError("tool_choice asks for a call, but tools has no such function")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def callable(self) -> list[Schema]:
        """Those of the tools that `tool_choice` allows."""
        if isinstance(choice := self.tool_choice, FunctionTool):
            return [tool.function for tool in self.tools if tool.function["name"] == choice.function["name"]]
        return [] if choice == "none" else [tool.function for tool in self.tools]

    @property
    def answer_schema(self) -> Schema | None:
        form = self.response_format
        return form.json_schema.schema_ if form.json_schema else None if form.type == "text" else {"type": "object"}
