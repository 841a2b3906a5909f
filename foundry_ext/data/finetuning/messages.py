"""Conversations in one form, whichever way they were written, and whether a text holds all of a message."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from foundry_ext.config.datasets import listed
from foundry_ext.errors import DataError

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_INLINE_REASONING = re.compile(r".*</(think\w*|reason\w*)>|\s*<(\w+)>.*</\2>", re.DOTALL)
_MARKUP = re.compile(r"<[^<>]*>|/\w+")  # a template may rewrite these, as in <think> or /no_think


class Conversation(NamedTuple):
    place: str  # as in 'chat.jsonl, line 7'
    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, object] | None = None  # the record's own, for the template

    def learnt_turns(self) -> list[int]:
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant" and message.get("weight", 1)
        ]


def from_json(value: object, what: str, place: str) -> Any:
    """A table's cell, and a tool call from an API, hold lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as failure:
        raise DataError(
            f"{place}: the {what} are not valid JSON ({failure}). Fix or remove the record."
        ) from None


def read_message(written: object, place: str) -> Message:
    """From OpenAI's form or ShareGPT's. Its content is text, or a tool's result as an object."""
    # Templates ask whether a key is there, and tables give every message every key.
    items = written.items() if isinstance(written, dict) else ()
    renamed = {"from": "role", "value": "content"}
    message: Message = {renamed.get(key) or key: item for key, item in items if item is not None}
    if not isinstance(message.get("role"), str):
        raise DataError(f'{place}: expected an object such as {{"role": "user", "content": "Hello"}}.')
    role = message["role"].strip().lower()
    message["role"] = _ROLES.get(role, message["role"])
    if False in (message.get("loss"), message.get("train")):  # other trainers' spellings
        message["weight"] = 0
    if message.get("weight", 1) not in (0, 1):
        raise DataError(f"{place}: its weight is {message['weight']!r}. Give 0, to leave it unscored, or 1.")

    calls = from_json(message.pop("tool_calls", None) or [], "tool calls", place)
    if function := message.pop("content" if role == "function_call" else "function_call", None):
        functions = from_json(function, "tool calls", place)
        calls = [{"type": "function", "function": each} for each in listed(functions)]
    if calls:
        message["tool_calls"] = [_read_call(call, place) for call in listed(calls)]

    content: Any = message.get("content", "" if calls else None)
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )
    if is_parts and all(part["type"] == "text" and isinstance(part.get("text"), str) for part in content):
        content = "".join(part["text"] for part in content)
    elif is_parts and (message["role"] != "tool" or any(part["type"] in part for part in content)):
        kinds = ", ".join(dict.fromkeys(str(part["type"]) for part in content))
        raise DataError(f"{place}: its content has parts of type {kinds}, and only text can be trained on.")
    if not isinstance(content, str) and not (message["role"] == "tool" and isinstance(content, list | dict)):
        raise not_text(content, "content", place)
    return message | {"content": content}


def not_text(value: object, field: str, place: str) -> DataError:
    kind = "null" if value is None else f"a value of type {type(value).__name__}"
    return DataError(f"{place}: '{field}' holds {kind}, not text. Fix or remove the record.")


def _read_call(call: Any, place: str) -> Message:
    function = _function_of(call)
    if not isinstance(function.get("name"), str):
        raise DataError(f"{place}: tool_calls must be a list of objects that each name a function.")
    misnamed = [key for key in ("parameters", "params", "args", "input") if function.get(key)]
    if misnamed and not function.get("arguments"):
        raise DataError(
            f"{place}: a tool call has '{misnamed[0]}', where templates read 'arguments'. Rename it."
        )
    return _with_arguments(call, from_json(function.get("arguments") or {}, "call's arguments", place))


def _function_of(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}


def _with_arguments(call: Message, arguments: object) -> Message:
    function = _function_of(call) | {"arguments": arguments}
    return call | {"function": function} if "function" in call else function


def with_json_text(conversation: Conversation) -> Conversation:
    """With tool calls' arguments and results as JSON text."""
    messages = [dict(message) for message in conversation.messages]
    for message in messages:
        if not isinstance(message["content"], str):
            message["content"] = json.dumps(message["content"], ensure_ascii=False)
        if "tool_calls" in message:
            message["tool_calls"] = [
                _with_arguments(call, json.dumps(_function_of(call)["arguments"], ensure_ascii=False))
                for call in message["tool_calls"]
            ]
    return conversation._replace(messages=messages)


def reasoning_of(message: Message) -> str:
    return next((str(message[key]) for key in _REASONING_KEYS if message.get(key)), "")


def missing_part(message: Message, text: str, with_reasoning: bool) -> str | None:
    """What of the message isn't in the text: its tool call, its text or its reasoning."""
    for function in map(_function_of, message.get("tool_calls", ())):
        arguments = function["arguments"]
        is_encoded_twice = isinstance(arguments, str) and json.dumps(arguments, ensure_ascii=False) in text
        if is_encoded_twice or not _holds(text, function["name"]) or not _holds(text, arguments):
            return "tool call"
    content = message["content"]
    inline = _INLINE_REASONING.match(content) if message["role"] == "assistant" else None
    if inline:
        content = content[inline.end() :]
    if not _holds(text, content):
        return "text"
    reasoning = (reasoning_of(message), inline[0] if inline else "")
    return "reasoning" if with_reasoning and not all(_holds(text, each) for each in reasoning) else None


def missing_tool(tools: list[Any], text: str) -> str | None:
    """The name of a tool whose name, description or parameters aren't in the text."""
    for function in map(_function_of, tools):
        parameters = list((function.get("parameters") or {}).get("properties") or ())
        if not all(
            _holds(text, each) for each in (function.get("name"), function.get("description"), *parameters)
        ):
            return str(function.get("name"))
    return None


def _holds(text: str, value: object) -> bool:
    """Whether the text has every string in the value, apart from white space, markup and JSON's escapes."""
    if isinstance(value, str) and value in text:
        return True
    if isinstance(value, dict | list) and "'" in repr(value) and repr(value) in text:
        return False  # the template has printed a Python object
    squeezed = "".join(text.split())
    for piece in (piece.strip() for string in _strings_in(value) for piece in _MARKUP.split(string)):
        spellings = (piece, json.dumps(piece, ensure_ascii=False)[1:-1], json.dumps(piece)[1:-1])
        if not any("".join(spelling.split()) in squeezed for spelling in spellings):
            return False
    return True


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings_in(item)
