"""The bodies of OpenAI's requests, as far as we honour them. Any other option is refused by its name."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from potluck.server.refusal import Refusal

MOST_CHOICES = 128
MOST_TEXTS = 2048  # In one request: inputs to embed, or prompts times `n`.

Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Tokens = Annotated[list[int], Field(fail_fast=True)]
Texts = (
    str
    | Tokens
    | Annotated[list[str], Field(fail_fast=True)]
    | Annotated[list[Tokens], Field(fail_fast=True)]
)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null for the options that their users left out."""
        return (
            {key: each for key, each in given.items() if each is not None} if type(given) is dict else given
        )


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Schema(_Strict):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # It is enforced either way.


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Function(_Strict):
    name: Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class TextPart(_Strict):
    model_config = ConfigDict(extra="ignore")
    type: Literal["text"]
    text: str


class CalledFunction(_Strict):
    model_config = ConfigDict(extra="ignore")
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(_Strict):
    model_config = ConfigDict(extra="ignore")
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Strict):
    """Clients send replies back with whatever they have added to them, which is no option."""

    model_config = ConfigDict(extra="ignore")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Body(_Strict):
    model: str | None = None
    user: str | None = None


class Embeddings(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"


class Generation(Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=10)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    logit_bias: Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=4096)] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    # These label a request, or ask for what happens anyway.
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class Completion(Generation):
    prompt: Texts
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""


class ChatCompletion(Generation):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=512)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = ["text"]
    chat_template_kwargs: dict[str, bool | int | str] = {}


B = TypeVar("B", bound=Body)


def parse(kind: type[B], body: bytes) -> B:
    try:
        given = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(given, dict):
        raise Refusal("The body must be a JSON object.")
    try:
        return kind.model_validate(given)
    except ValidationError as errors:
        problems = errors.errors(include_input=False, include_url=False)
    # Of a value that may have several forms, the form that it follows furthest says most.
    first = [each for each in problems if each["loc"][0] == problems[0]["loc"][0]]
    problem = max(first, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    name = _path(given, problem["loc"], problem["type"] == "missing")[:200]
    if problem["type"] in ("extra_forbidden", "none_required"):
        raise Refusal(
            f"This server does not support {name}. Leave it out.", name, code="unsupported_parameter"
        )
    raise Refusal(f"{name}: {problem['msg']}.", name, code="invalid_value")


def _path(given: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """pydantic's location, without the names of the forms that it tried."""
    path = ""
    for i, step in enumerate(location, start=1):
        if isinstance(step, int) and isinstance(given, list):
            given, path = given[step], f"{path}[{step}]"
        elif isinstance(given, dict) and (step in given or (missing and i == len(location))):
            given, path = given.get(step), f"{path}.{step}"
    return path.removeprefix(".")
