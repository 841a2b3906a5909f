"""Render a conversation with the tokenizer's chat template, and find the assistant's turns in the text."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from foundry_ext.data.finetuning.records import Conversation, Message
from foundry_ext.errors import ConfigError, DataError

_MARK = "\ufdd0mark\ufdd1"  # noncharacters, which no text holds
_QUESTION = "\ufdd0question\ufdd1"
_PROBE = Conversation(
    "A question and its answer",
    [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _MARK}],
    None,
)


class ChatTemplate:
    """Few templates mark the assistant's text, so it is found by rendering parts of the conversation."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, variables

    def render(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the span of each assistant turn from after its header through its end token."""
        messages = conversation.messages
        text = self._text(conversation, messages)
        spans = []
        for index, message in enumerate(messages):
            _require_shown(message, text, f"{conversation.place}, message {index + 1}")
            if message["role"] == "assistant":
                span = self._span_of_prefixes(conversation, index, text)
                spans.append(span or self._span_of_content(conversation, index, text))
        return text, spans

    def _span_of_prefixes(self, conversation: Conversation, index: int, text: str) -> tuple[int, int] | None:
        """From where a model would be prompted to where the conversation could end."""
        header, _, tail = self._frame
        before = self._text(conversation, conversation.messages[:index], prompting=True)
        through = self._text(conversation, conversation.messages[: index + 1]).removesuffix(tail)
        if not (text.startswith(through) and through.startswith(before)):
            return None
        return len(before) + len(header) * text.startswith(header, len(before)), len(through)

    def _span_of_content(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        """For templates that write a turn differently when it is the last, as Mistral's and Qwen 3's do."""
        messages = list(conversation.messages)
        messages[index] = {"role": "assistant", "content": _MARK}
        before, mark, after = self._text(conversation, messages).partition(_MARK)
        rest = self._frame[1].sub("", after, count=1)
        if not (mark and text.startswith(before) and text.endswith(after)):
            raise DataError(
                f"{conversation.place}: message {index + 1} can't be told apart in the chat template's text. "
                "Give a template that renders each turn by itself, as tokenizer.kwargs.chat_template."
            )
        return len(before), len(text) - len(rest)

    @cached_property
    def _frame(self) -> tuple[str, re.Pattern[str], str]:
        """A turn's header if the template has no generation prompt, its ending, and what follows that."""
        question = _PROBE.messages[:1]
        asked, prompted = (self._text(_PROBE, question, prompting) for prompting in (False, True))
        before, _, closing = self._text(_PROBE, _PROBE.messages).partition(_MARK)
        header = before.removeprefix(asked) if asked == prompted and before.startswith(asked) else ""
        added = sorted((each for each in self._tokenizer.get_added_vocab() if each.strip()), key=len)
        token = re.compile("|".join(map(re.escape, added[::-1])) or "(?!)")
        start, end = (
            found.span() if (found := token.search(closing)) else [len(closing.rstrip() or closing)] * 2
        )
        # Only the last turn may have that token. The others then have the one that ends a question, or none.
        enders = "|".join(map(re.escape, token.findall(closing[:end] + asked.partition(_QUESTION)[2])))
        ending = re.compile(rf"\A(?:{re.escape(closing[:start])})?(?:\s*(?:{enders or '(?!)'}))?")
        return header, ending, closing[end:]

    def _text(self, conversation: Conversation, messages: list[Message], prompting: bool = False) -> str:
        if not self._tokenizer.chat_template:
            raise ConfigError(
                f"{conversation.place} is a conversation, and the tokenizer has no chat template. Use an "
                "instruction-tuned model's tokenizer, or set tokenizer.kwargs.chat_template."
            )
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=conversation.tools,
                tokenize=False,
                add_generation_prompt=prompting,
                **self._variables,
            )
        except Exception as failure:  # a template can raise anything
            raise DataError(
                f"{conversation.place}: the chat template refuses it ({type(failure).__name__}: {failure})."
            ) from None


def _require_shown(message: Message, text: str, place: str) -> None:
    """A template that knows no tools drops their calls, and would teach an empty answer."""
    calls = message.get("tool_calls", [])
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise DataError(f"{place}: tool_calls must be a list of objects that each name a function.")
        if function["name"] not in text:
            raise DataError(
                f"{place}: the chat template leaves its tool call out. Give one that renders tool_calls, "
                "as tokenizer.kwargs.chat_template."
            )
