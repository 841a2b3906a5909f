"""The pair or the conversation in each record of a fine-tuning file."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from foundry_ext.config.datasets import FinetuningDataset, listed
from foundry_ext.data.finetuning.messages import Conversation, Message, from_json, not_text, read_message
from foundry_ext.data.sources.documents import Fields, Record, checked_text, find_field, same_name
from foundry_ext.errors import DataError

_PLACEHOLDER = re.compile(r"\{([\w.][\w. -]*)\}")  # as in "summarize: {article}"
_USUAL_FIELDS = (
    *("messages", "conversations", "prompt", "response", "completion", "instruction", "input", "output"),
    *("system", "history", "tools", "chat_template_kwargs", "chosen", "rejected", "context"),
)


class Pair(NamedTuple):
    prompt: str
    response: str


class Sample(NamedTuple):
    """What is read of one record."""

    examples: list[Pair | Conversation]  # one, or a chosen and a rejected one
    numbers: list[float]  # its `keep_fields`


class ExampleFields(Fields):
    """Reads the fields that `options` name, or else whichever usual shape a record has.

    With `has_template`, Alpaca's records are conversations, and otherwise pairs.
    """

    def __init__(self, options: FinetuningDataset, has_template: bool = False) -> None:
        self._options, self._has_template = options, has_template
        named = [options.prompt_field, options.response_field, options.messages_field]
        named += options.keep_fields or []
        self.key = [*named, True] if options.preferences else named
        paths = [path for field in filter(None, named) for path in paths_in(field)]
        self.likely_names = [*paths, *(path.partition(".")[0] for path in paths), *_USUAL_FIELDS]

    def columns(self, names: list[str], place: str) -> list[str]:
        wanted = [name.casefold() for name in self.likely_names]
        found = [find_field(names, name, place) for name in names if name.strip().casefold() in wanted]
        return found if len(found) > 1 else names  # all, so that an error can list them

    def documents(self, records: Iterable[Record], where: str) -> Iterator[Sample]:
        empty_count, first_empty = 0, 0
        for number, record in records:
            if not isinstance(record, dict):
                raise DataError(
                    f"{where} {number}: expected an object with a pair or messages. Fix or remove it."
                )
            place = f"{where} {number}"
            examples = self._preference(record, place) or [self._example(record, place)]
            if all(
                each.response.strip() if isinstance(each, Pair) else each.learnt_turns() for each in examples
            ):
                yield Sample(
                    examples, [_number(record, name, place) for name in self._options.keep_fields or ()]
                )
            else:
                empty_count, first_empty = empty_count + 1, first_empty or number
        if empty_count:
            warnings.warn(
                f"{where} {first_empty}: the response is empty, or has no weight. Records like it in this "
                f"file, {empty_count:,} in all, were left out.",
                stacklevel=2,
            )

    def _preference(self, record: dict[str, Any], place: str) -> list[Pair | Conversation]:
        """The chosen and the rejected example, or nothing if the record is read as another shape."""
        options = self._options
        usual = {name.strip().casefold(): value for name, value in record.items()}
        others = ("messages", "conversations", "response", "completion", "output")
        is_other = options.response_field or options.messages_field or any(map(usual.get, others))
        if not options.preferences and (is_other or not usual.keys() >= {"chosen", "rejected"}):
            return []
        sides = {name: _look_up(record, name, place, "response") for name in ("chosen", "rejected")}
        chosen, rejected = map(_as_messages, sides.values())
        field = options.prompt_field or "prompt"
        # Each side may be a whole conversation, whose shared start is the prompt. A `prompt` repeats it.
        shared = 0
        while shared + 1 < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
            shared += 1
        prompt: object
        if shared and chosen[0]["role"] != "assistant":
            prompt, sides = chosen[:shared], {"chosen": chosen[shared:], "rejected": rejected[shared:]}
        else:
            prompt = _value(record, field, place, "prompt")
        return [_paired(prompt, field, side, name, usual, place) for name, side in sides.items()]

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
        for name in ("input", "context"):  # Alpaca's and Dolly's
            is_unused = usual.get(name) and not same_name(response_field, name)
            if is_unused and same_name(prompt_field, "instruction"):
                raise DataError(
                    f"{place}: dataset.prompt_field would leave its `{name}` out. Write the prompt from both "
                    f'fields, as in "{{instruction}} {{{name}}}". Alpaca\'s records need no field named.'
                )
        prompt = _value(record, prompt_field, place, "prompt")
        response = _value(record, response_field, place, "response")
        example = _paired(prompt, prompt_field, response, response_field, usual, place)
        if isinstance(example, Pair) and usual.get("system") and not options.prompt_field:
            raise DataError(
                f'{place}: a pair has no place for its `system`. Set dataset.prompt_field to "{{system}} '
                '{prompt}", or to prompt to leave it out.'
            )
        return example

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


def _paired(
    prompt: object,
    prompt_field: str,
    response: object,
    response_field: str,
    usual: Mapping[str, object],
    place: str,
) -> Pair | Conversation:
    asked, told = _as_messages(prompt), _as_messages(response)
    if asked or told:  # TRL's shape, in which only the completion is learnt
        asked = [each | {"weight": 0} for each in asked] or [{"role": "user", "content": prompt}]
        return _conversation(asked + (told or [{"role": "assistant", "content": response}]), usual, place)
    return Pair(_text(prompt, prompt_field, place), _text(response, response_field, place))


def _number(record: dict[str, Any], field: str, place: str) -> float:
    text = "none"
    try:
        text = str(_look_up(record, field, place, "text")).strip().lower()
        number = float({"true": "1", "false": "0"}.get(text, text))
    except (DataError, ValueError):
        number = np.nan
    if not abs(number) <= 2**24:  # beyond which float32 rounds whole numbers
        raise DataError(
            f"{place}: dataset.keep_fields needs a field '{field}' with a number between -2**24 and 2**24, "
            f"written like -1200.5, and found {text[:40]!r}. Fix or remove the record."
        )
    return number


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


def _conversation(written: object, usual: Mapping[str, Any], place: str) -> Conversation:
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
