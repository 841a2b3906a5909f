"""The pair or the conversation in each record of a fine-tuning file."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from foundry_ext.config.datasets import FinetuningDataset, listed
from foundry_ext.data.finetuning.messages import Conversation, Message, from_json, not_text, read_message
from foundry_ext.data.sources.documents import Fields, Record, checked_text, find_field, same_name
from foundry_ext.errors import DataError

_PLACEHOLDER = re.compile(r"\{([\w.][\w. -]*)\}")  # as in "summarize: {article}"
_USUAL_FIELDS = (
    *("messages", "conversations", "prompt", "response", "completion", "instruction", "input", "output"),
    *("system", "history", "tools", "chat_template_kwargs"),
)


class Pair(NamedTuple):
    prompt: str
    response: str


class ExampleFields(Fields):
    """Reads the fields that `options` name, or else whichever usual shape a record has.

    With `has_template`, Alpaca's records are conversations, and otherwise pairs.
    """

    def __init__(self, options: FinetuningDataset, has_template: bool = False) -> None:
        self._options, self._has_template = options, has_template
        self.key = named = [options.prompt_field, options.response_field, options.messages_field]
        paths = [path for field in filter(None, named) for path in paths_in(field)]
        self.likely_names = [*paths, *(path.partition(".")[0] for path in paths), *_USUAL_FIELDS]

    def columns(self, names: list[str], place: str) -> list[str]:
        wanted = [name.casefold() for name in self.likely_names]
        found = [find_field(names, name, place) for name in names if name.strip().casefold() in wanted]
        return found if len(found) > 1 else names  # all, so that an error can list them

    def documents(self, records: Iterable[Record], where: str) -> Iterator[Pair | Conversation]:
        empty_count, first_empty = 0, 0
        for number, record in records:
            if not isinstance(record, dict):
                raise DataError(
                    f"{where} {number}: expected an object with a pair or messages. Fix or remove it."
                )
            example = self._example(record, f"{where} {number}")
            if example.response.strip() if isinstance(example, Pair) else example.learnt_turns():
                yield example
            else:
                empty_count, first_empty = empty_count + 1, first_empty or number
        if empty_count:
            warnings.warn(
                f"{where} {first_empty}: the response is empty, or has no weight. Records like it in this "
                f"file, {empty_count:,} in all, were left out.",
                stacklevel=2,
            )

    def _example(self, record: dict[str, Any], place: str) -> Pair | Conversation:
        options = self._options
        usual = {name.strip().casefold(): value for name, value in record.items()}
        if options.messages_field:
            return _conversation(_look_up(record, options.messages_field, place, "messages"), usual, place)
        if not (options.prompt_field or options.response_field):
            # A file of several shapes that went through a table has empty cells in the others' fields.
            for name in ("messages", "conversations"):
                if usual.get(name) or (name in usual and usual.keys().isdisjoint(("prompt", "instruction"))):
                    return _conversation(usual[name], usual, place)
            if "instruction" in usual and "output" in usual and not usual.get("prompt"):
                return self._alpaca(usual, place)
        prompt_field = options.prompt_field or "prompt"
        response_field = options.response_field or (
            "completion" if "completion" in usual and "response" not in usual else "response"
        )
        if prompt_field == "instruction" and response_field != "input" and usual.get("input"):
            raise DataError(
                f"{place}: dataset.prompt_field would leave its `input` out. Remove prompt_field and "
                'response_field, or write the prompt from both fields, as in "{instruction} {input}".'
            )
        prompt = _value(record, prompt_field, place, "prompt")
        response = _value(record, response_field, place, "response")
        asked, told = _as_messages(prompt), _as_messages(response)
        if asked or told:  # TRL's shape, in which only the completion is learnt
            asked = [each | {"weight": 0} for each in asked] or [{"role": "user", "content": prompt}]
            return _conversation(asked + (told or [{"role": "assistant", "content": response}]), usual, place)
        return Pair(_text(prompt, prompt_field, place), _text(response, response_field, place))

    def _alpaca(self, usual: dict[str, Any], place: str) -> Pair | Conversation:
        def joined(*names: str) -> str:
            texts = (_text(usual[name], name, place) for name in names if usual.get(name) not in (None, ""))
            return "\n\n".join(filter(str.strip, texts))

        output = _text(usual["output"], "output", place)
        history = from_json(usual.get("history") or [], "history's turns", place)
        if not output.strip() or not (self._has_template or history):
            return Pair(joined("system", "instruction", "input") + "\n\n", output)
        texts = [
            *(text for exchange in listed(history) for text in listed(exchange)),
            joined("instruction", "input"),
            output,
        ]
        roles = ("user", "assistant")
        return _conversation(
            [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)], usual, place
        )


def paths_in(field: str) -> list[str]:
    """The fields that a value of `prompt_field` or the like reads."""
    return _PLACEHOLDER.findall(field) or [field]


def _value(record: dict[str, Any], field: str, place: str, role: str) -> object:
    """What a field holds, or the text that its placeholders make."""

    def filled(placeholder: re.Match[str]) -> str:
        value = _look_up(record, placeholder[1], place, role)
        return str(value) if isinstance(value, int | float) else _text(value, placeholder[1], place)

    return (
        _PLACEHOLDER.sub(filled, field)
        if _PLACEHOLDER.search(field)
        else _look_up(record, field, place, role)
    )


def _look_up(record: dict[str, Any], field: str, place: str, role: str) -> object:
    """Dots lead into objects and lists, as in `translation.de` or `answers.0`."""
    if field in record:
        return record[field]
    value: object = record
    for name in [field] if any(same_name(each, field) for each in record) else field.split("."):
        if isinstance(value, str):  # a table's cell
            value = from_json(value, f"fields of '{field}'", place)
        items = {str(index): item for index, item in enumerate(value)} if isinstance(value, list) else value
        items = items if isinstance(items, dict) else {}
        value = items[find_field(items, name, place, role)]
    return value


def _text(value: object, field: str, place: str) -> str:
    if not isinstance(value, str | bytes):
        raise not_text(value, field, place)
    return checked_text(value, place)


def _as_messages(value: object) -> list[Message]:
    """Empty unless the value is a list of messages, or JSON for one."""
    if isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content)"', value):
        with contextlib.suppress(DataError):
            value = from_json(value, "messages", "")
    return (
        value
        if isinstance(value, list) and all(isinstance(each, dict) and "role" in each for each in value)
        else []
    )


def _conversation(written: object, usual: dict[str, Any], place: str) -> Conversation:
    """`usual` is the record, with its fields' names in lower case."""
    written, tools = (
        from_json(written, "messages", place),
        from_json(usual.get("tools") or [], "tools", place),
    )
    variables = from_json(usual.get("chat_template_kwargs") or {}, "chat_template_kwargs", place)
    if not (isinstance(written, list) and isinstance(tools, list) and isinstance(variables, dict)):
        raise DataError(f"{place}: messages and tools must be lists, and chat_template_kwargs an object.")
    messages = [read_message(each, f"{place}, message {number}") for number, each in enumerate(written, 1)]
    roles = [message["role"] for message in messages]
    if usual.get("system") and not (roles[:1] == ["system"] and messages[0]["content"] == usual["system"]):
        messages.insert(0, {"role": "system", "content": _text(usual["system"], "system", place)})
    if "assistant" not in roles or messages[0]["role"] == "assistant":
        raise DataError(
            f"{place}: a conversation needs a turn with the role `assistant`, and must open with another "
            f"role. This one's roles are {', '.join(roles[:8]) or 'none'}. Fix or remove it."
        )
    if any("from" in each for each in written):  # ShareGPT lists bare functions
        tools = [each if "function" in each else {"type": "function", "function": each} for each in tools]
    return Conversation(place, messages, tools or None, variables)
