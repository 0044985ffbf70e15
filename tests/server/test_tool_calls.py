"""Calls are read back in the way that a template writes them, however the reply is cut into pieces."""

import json
import random

import pytest

from potluck.server.tool_calls import Call, CallReader, learn_format


def as_object(name, arguments, key="arguments", **more):
    return json.dumps({"name": name, key: arguments, **more}, ensure_ascii=False)


def as_pairs(arguments, pair):
    return "".join(
        pair.format(key, value if isinstance(value, str) else json.dumps(value))
        for key, value in arguments.items()
    )


WAYS = {
    "tagged, as Qwen's": lambda calls: "\n".join(
        f"<tool_call>\n{as_object(*call)}\n</tool_call>" for call in calls
    ),
    "bare, as Llama's": lambda calls: "; ".join(as_object(*call, "parameters") for call in calls),
    "a list, as Mistral's": lambda calls: (
        f"[TOOL_CALLS] [{', '.join(as_object(*call, id='x') for call in calls)}]"
    ),
    "name, then JSON": lambda calls: "".join(
        f"[TOOL_CALLS]{name}[ARGS]{json.dumps(given)}" for name, given in calls
    ),
    "elements, as Qwen-Coder's": lambda calls: "\n".join(
        f"<tool_call>\n<function={name}>\n"
        + as_pairs(given, "<parameter={}>\n{}\n</parameter>\n")
        + "</function>\n</tool_call>"
        for name, given in calls
    ),
    "pairs, as GLM's": lambda calls: "".join(
        f"\n<tool_call>{name}\n"
        + as_pairs(given, "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call>"
        for name, given in calls
    ),
}
SCHEMAS = {"get": {"properties": {"code": {"type": "string"}}}, "get_all": {}}
CALLS = [
    Call("get", {"code": "007", "deep": {"é}": [1, None]}, "times": 2}),
    Call("get_all", {}),
    Call("get", {"code": "12"}),
]


def template(way):
    def render(chat):
        reply = chat.messages[-1]
        calls = [tuple(call["function"].values()) for call in reply.get("tool_calls", ())]
        return f"{json.dumps(chat.tools)}<user>Hi<assistant>{way(calls) if calls else reply['content']}<end>"

    return render


def read(form, text, seed):
    reader, shown, draws = CallReader(form, SCHEMAS, begun=False), "", random.Random(seed)
    while text:
        count = draws.randint(1, 1 + 5 * seed)
        shown, text = shown + reader.feed(text[:count]), text[count:]
    return shown, *reader.finish()


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_calls_come_back_and_only_the_text_before_them_is_content(way):
    form = learn_format(template(way))
    for seed in range(5):
        assert read(form, "Let me look.\n\n" + way(CALLS), seed) == ("Let me look.", "", CALLS)
        for text in ("A <tool> or [TOOL] is {no} call.\n", way([Call("unknown", {})]), way(CALLS)[:12]):
            shown, rest, calls = read(form, text, seed)
            assert (shown + rest, calls) == (text, [])


def test_a_template_that_hides_tools_or_writes_calls_in_an_unknown_way_has_no_format():
    assert learn_format(lambda chat: "".join(message["content"] for message in chat.messages)) is None
    assert learn_format(template(lambda calls: f"<call>{calls[0][0]}(**{calls[0][1]!r})")) is None
