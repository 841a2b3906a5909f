"""The pair or the conversation in each record of a fine-tuning file."""

import json
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from foundry_ext.config.datasets import FinetuningDataset
from foundry_ext.data.sources.documents import Fields, Record, checked_text, find_field, same_name
from foundry_ext.errors import DataError

Message = dict[str, Any]


class Pair(NamedTuple):
    prompt: str
    response: str


class Conversation(NamedTuple):
    place: str  # as in 'chat.jsonl, line 7'
    messages: list[Message]
    tools: list[Any] | None


class ExampleFields(Fields):
    """A record is a conversation if it has messages, unless the config names a pair's fields."""

    def __init__(self, options: FinetuningDataset) -> None:
        self._options = options
        self._prompt = options.prompt_field or "prompt"
        self._messages = options.messages_field or "messages"
        self.key = [options.prompt_field, options.response_field, options.messages_field]
        self.likely_names = [self._prompt, self._messages]

    def columns(self, names: list[str], place: str) -> list[str]:
        found = list(self._find(names, place).values())
        if not self._options.messages_field:  # rows without messages may hold pairs
            found += [name for name in names if name in ("prompt", "response", "completion")]
        return list(dict.fromkeys(found))

    def documents(self, records: Iterable[Record], where: str) -> Iterator[Pair | Conversation]:
        empty_count, first_empty = 0, 0
        for number, record in records:
            place = f"{where} {number}"
            if not isinstance(record, dict):
                raise DataError(f"{place}: expected an object with a pair or messages. Fix or remove it.")
            # A file of both kinds that went through a table has empty cells in the other kind's fields.
            is_pair = "prompt" in record and record.get("messages") in (None, "")
            names = [name for name in record if not (is_pair and name == "messages")]
            found = self._find(names, place)
            if "messages" in found:
                tools = _as_list(record.get(found.get("tools", "")) or [], "tools", place)
                yield Conversation(place, _messages(record[found["messages"]], place), tools or None)
                continue
            pair = Pair(*(_text(record[found[role]], found[role], place) for role in Pair._fields))
            if pair.response.strip():
                yield pair
            else:
                empty_count, first_empty = empty_count + 1, first_empty or number
        if empty_count:
            warnings.warn(
                f"{where} {first_empty}: the response is empty. Records like it in this file, "
                f"{empty_count:,} in all, were left out.",
                stacklevel=2,
            )

    def _find(self, names: list[str], place: str) -> dict[str, str]:
        def has(wanted: str) -> bool:
            return any(same_name(name, wanted) for name in names)

        options = self._options
        wanted = {"prompt": self._prompt, "response": options.response_field or "response"}
        if options.messages_field or (
            has("messages") and not (options.prompt_field or options.response_field)
        ):
            wanted = {"messages": self._messages, **({"tools": "tools"} if has("tools") else {})}
        elif not options.response_field and not has("response") and has("completion"):
            wanted["response"] = "completion"
        return {role: find_field(names, name, place, role) for role, name in wanted.items()}


def _text(value: object, field: str, place: str) -> str:
    if not isinstance(value, str | bytes):
        kind = "null" if value is None else f"a value of type {type(value).__name__}"
        raise DataError(f"{place}: '{field}' holds {kind}, not text. Fix or remove the record.")
    return checked_text(value, place)


def _as_list(value: object, field: str, place: str) -> list[Any]:
    if isinstance(value, str):  # a table's cell holds the list as JSON
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as failure:
            raise DataError(
                f"{place}: the {field} are neither a list nor JSON for one ({failure})."
            ) from None
    if not isinstance(value, list):
        raise DataError(f"{place}: the {field} aren't a list. Fix or remove the record.")
    return value


def _messages(value: object, place: str) -> list[Message]:
    messages: list[Message] = []
    for number, written in enumerate(_as_list(value, "messages", place), 1):
        here = f"{place}, message {number}"
        if not isinstance(written, dict) or not isinstance(written.get("role"), str):
            raise DataError(f'{here}: expected an object such as {{"role": "user", "content": "Hello"}}.')
        # Templates ask whether a key is there, and tables give every message every key.
        message = {key: item for key, item in written.items() if item is not None}
        if (role := message["role"].strip().lower()) in ("system", "user", "assistant", "tool"):
            message["role"] = role
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        content = message.get("content", "" if "tool_calls" in message else None)
        is_structured = isinstance(content, list) or (isinstance(content, dict) and message["role"] == "tool")
        # Text is kept as it is: inside JSON or Arrow, saving the file can't have changed its line ends.
        if not is_structured and not isinstance(content, str):
            content = _text(content, "content", here)
        messages.append(message | {"content": content})
    roles = [message["role"] for message in messages]
    if "assistant" not in roles[1:] or roles[0] == "assistant":
        listed = ", ".join(roles[:8]) or "none"
        raise DataError(
            f"{place}: a conversation needs a turn with the role `assistant`, and must open with another "
            f"role. This one's roles are {listed}. Fix or remove it."
        )
    return messages
