"""Render a conversation with the tokenizer's chat template, and find what the model must generate.

Few templates mark the assistant's text, so it is found by rendering the conversation up to each turn. Two
rules hold for any template: all of a record reaches its rows, and a turn is scored from the end of its
generation prompt through the token that stops it.
"""

import itertools
import re
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from foundry_ext.data.finetuning.messages import (
    Conversation,
    Message,
    missing_part,
    missing_tool,
    reasoning_of,
    with_json_text,
)
from foundry_ext.errors import ConfigError, DataError

_MARK = "QZX{}XZQ"  # stands in for a text; no template holds, trims or escapes it
_QUESTION, _REASONING, _ANSWER, _NEXT = map(_MARK.format, ("question", "reasoning", "answer", "next"))
_PROBE = Conversation(
    "A question and its answer",
    [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}],
)
_UNIT = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)  # a tag, a word or a character
_REMEDY = "Fix the record, or give another template as tokenizer.kwargs.chat_template."


class Turn(NamedTuple):
    prompt: str  # all before the turn, as at inference
    answer: str  # through the token that stops it


class Example(NamedTuple):
    text: str
    scored: list[tuple[int, int]]  # spans of the text


class _Ending(NamedTuple):
    """How the template ends an assistant's turn. A stop is an added token, or empty if there is none."""

    stop: str  # of the last turn
    tail: str  # what follows that stop
    earlier_stop: str  # of a turn that another follows; it may be the next role's token


class ChatTemplate:
    """The tokenizer's template, with `variables` (`dataset.chat_template_kwargs`) set."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, object]) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self._added = tuple(sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True))
        self._added_token = re.compile("|".join(map(re.escape, self._added)) or "(?!)")
        self._endings: dict[bool, _Ending] = {}  # with tools and without, which may select other templates

    def examples(self, conversation: Conversation, by_turn: bool) -> list[Example]:
        """One for the whole conversation, or one a turn if `by_turn` or that text lacks a turn's prompt."""
        try:
            return self._examples(conversation, by_turn)
        except DataError as first:
            # Some templates take a call's arguments and its result only as JSON text.
            try:
                return self._examples(with_json_text(conversation), by_turn)
            except DataError as second:
                raise second if first.__cause__ else first from None

    def stop_ids(self) -> set[int]:
        """The token that stops a plain answer."""
        ending = self._ending(_PROBE)
        stop = ending.stop or ending.earlier_stop
        return {self._tokenizer.convert_tokens_to_ids(stop)} if stop else set()

    def content_of(self, answer: str) -> str:
        """An answer that has no stop token, without the reasoning and the markup that the template adds."""
        opening, reasoning_end, closing = self._markup
        if reasoning_end and reasoning_end in answer:
            answer = answer.partition(reasoning_end)[2]
        return answer.strip().removeprefix(opening).removesuffix(closing).strip()

    @cached_property
    def _markup(self) -> tuple[str, str, str]:
        """What comes before an answer's content, between its reasoning and its content, and after that."""
        try:
            opening, _, closing = self._turn(_PROBE, 1).answer.partition(_ANSWER)
            question, answer = _PROBE.messages
            reasoned = self._text(_PROBE, [question, answer | {"reasoning_content": _REASONING}])
        except DataError:  # it takes no such conversation
            return "", "", ""
        reasoning_end = reasoned.partition(_REASONING)[2].partition(_ANSWER)[0].strip()
        last_tag = re.search(r"</\w+>\s*$", opening)  # of a template that finds the reasoning in the content
        closing = closing.removesuffix(self._stop_of(closing))
        return opening.strip(), reasoning_end or (last_tag[0].strip() if last_tag else ""), closing.strip()

    def _examples(self, conversation: Conversation, by_turn: bool) -> list[Example]:
        turns = {index: self._turn(conversation, index) for index in conversation.learnt_turns()}
        last = max(turns)
        for index, turn in turns.items():
            self._require_shown(conversation, index, turn.answer, with_reasoning=index == last)
        if not by_turn and (whole := self._whole(conversation, turns)):
            self._require_context(conversation, last, turns[last].prompt)
            return [whole]
        for index, turn in turns.items():
            self._require_context(conversation, index, turn.prompt)
        return [
            Example(prompt + answer, [(len(prompt), len(prompt + answer))])
            for prompt, answer in turns.values()
        ]

    def _whole(self, conversation: Conversation, turns: dict[int, Turn]) -> Example | None:
        text, through_last = self._text(conversation, conversation.messages), "".join(turns[max(turns)])
        if not text.startswith(through_last):
            text = through_last
        scored = []
        for index, (prompt, answer) in turns.items():
            if not text.startswith(prompt):
                return None
            # An earlier turn may end otherwise than the last, or lose its reasoning.
            if not text.startswith(answer, len(prompt)):
                followed = self._followed(conversation, index)[len(prompt) :]
                stops = (self._stop_of(answer), self._ending(conversation).earlier_stop)
                ends = [followed.rfind(stop) + len(stop) for stop in stops if stop and stop in followed]
                answer = followed[: max(ends, default=0)]
                is_in_text = answer and text.startswith(answer, len(prompt))
                if not is_in_text or missing_part(conversation.messages[index], answer, with_reasoning=False):
                    return None
            scored.append((len(prompt), len(prompt) + len(answer)))
        return Example(text, scored)

    def _turn(self, conversation: Conversation, index: int) -> Turn:
        messages, ending = conversation.messages, self._ending(conversation)
        prompt = self._text(conversation, messages[:index], prompting=True)
        through = self._text(conversation, messages[: index + 1])
        if through.startswith(prompt):
            answer = through[len(prompt) :]
        else:
            answer = self._answer_after_other_prompt(conversation, index)
        if ending.stop and self._stop_of(answer.removesuffix(ending.tail)):
            return Turn(prompt, answer.removesuffix(ending.tail))
        # The template leaves the turn open, so the next role's token stops it, or else an EOS.
        marked = conversation._replace(
            messages=[*messages[:index], messages[index] | {"content": _ANSWER}, *messages[index + 1 :]]
        )
        end = self._text(marked, marked.messages[: index + 1]).rstrip()[-len(_ANSWER) :]
        following = self._followed(marked, index).split(end)[1:]
        if following and (found := self._added_token.search(following[-1])):
            return Turn(prompt, answer.rstrip() + following[-1][: found.end()])
        return Turn(prompt, answer + self._tokenizer.eos_token)

    def _answer_after_other_prompt(self, conversation: Conversation, index: int) -> str:
        """For a template that writes the system's text, or the answer's start, only when it prompts."""
        *earlier, previous, own = conversation.messages[: index + 1]
        marked = [*earlier, previous | {"content": _NEXT}]
        prompt = self._text(conversation, marked, prompting=True).rpartition(_NEXT)[2]
        through = self._text(conversation, [*marked, own]).rpartition(_NEXT)[2]
        units = zip(_UNIT.findall(prompt), _UNIT.findall(through), strict=False)
        shared = sum(len(unit) for unit, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], units))
        forced, answer = prompt[shared:], through[shared:]
        # The answer can follow a forced start that is empty reasoning, or opens reasoning that it closes.
        opened = re.search(r"<(\w+)>\s*$", forced)
        is_left_open = opened and f"</{opened[1]}>" not in answer
        loses_reasoning = forced.strip() and not opened and reasoning_of(own)
        is_records_text = forced not in self._text(conversation, _PROBE.messages[:1], prompting=True)
        if is_left_open or loses_reasoning or is_records_text:
            raise DataError(
                f"{conversation.place}, message {index + 1}: the chat template's generation prompt ends with "
                f"{forced[-40:]!r}, and it writes this answer without that. Give the answer its reasoning, "
                "or set a variable such as enable_thinking in dataset.chat_template_kwargs."
            )
        return answer

    def _followed(self, conversation: Conversation, index: int) -> str:
        """The text through this turn and the header of the next."""
        through, following = conversation.messages[: index + 1], {"role": "user"}
        if "tool_calls" in through[-1]:
            results = [
                each for each in conversation.messages[index + 1 : index + 2] if each["role"] == "tool"
            ]
            following = results[0] if results else {"role": "tool"}
        return self._text(conversation, [*through, following | {"content": _NEXT}], True).partition(_NEXT)[0]

    def _stop_of(self, answer: str) -> str:
        return next((token for token in self._added if answer.endswith(token)), "")

    def _ending(self, conversation: Conversation) -> _Ending:
        if (has_tools := bool(conversation.tools)) not in self._endings:
            probe = conversation._replace(messages=_PROBE.messages)
            last = self._text(probe, probe.messages).partition(_ANSWER)[2]
            earlier = self._followed(probe, 1).partition(_ANSWER)[2]
            # Where every turn has an EOS, a token before it only closes the content.
            eos = self._tokenizer.eos_token
            token = re.compile(re.escape(eos)) if eos in last and eos in earlier else self._added_token
            stop, earlier_stop = token.search(last), token.search(earlier)
            self._endings[has_tools] = _Ending(
                stop[0] if stop else "",
                last[stop.end() :] if stop else "",
                earlier_stop[0] if earlier_stop else "",
            )
        return self._endings[has_tools]

    def _require_context(self, conversation: Conversation, turn: int, prompt: str) -> None:
        """Refuse a prompt that lacks the tools, or a message that isn't learnt in its own right."""
        if name := missing_tool(conversation.tools or [], prompt):
            raise DataError(
                f"{conversation.place}: the chat template leaves the tool '{name}' out. {_REMEDY}"
            )
        # A short text may be in the prompt by chance, and a mark can't be.
        learnt, marked = conversation.learnt_turns(), conversation.messages[:turn]
        given = [index for index in range(turn) if index not in learnt]
        for index in given:
            if marked[index]["content"] and "tool_calls" not in marked[index]:
                marked[index] = marked[index] | {"content": _MARK.format(index)}
        marked_prompt = self._text(conversation, marked, prompting=True)
        for index in given:
            mark = _MARK.format(index)
            is_skipped = marked[index]["content"] == mark and mark not in marked_prompt
            self._require_shown(conversation, index, "" if is_skipped else prompt, with_reasoning=False)

    def _require_shown(self, conversation: Conversation, index: int, text: str, with_reasoning: bool) -> None:
        message = conversation.messages[index]
        if part := missing_part(message, text, with_reasoning):
            raise DataError(
                f"{conversation.place}, message {index + 1}: the chat template leaves its {part} out, or "
                f"garbles it. Its role is '{message['role']}'. {_REMEDY}"
            )

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Templates for models that also see images may want content as a list of parts."""
        parts = [{"role": "user", "content": [{"type": "text", "text": _QUESTION}]}]
        reads_parts = self._shows(parts, _QUESTION) and not self._shows(parts, "'type'")
        return reads_parts and not self._shows(_PROBE.messages[:1], _QUESTION)

    @cached_property
    def _knows_developer(self) -> bool:
        return self._shows([{"role": "developer", "content": _NEXT}, _PROBE.messages[0]], _NEXT)

    def _shows(self, messages: list[Message], text: str) -> bool:
        try:
            return text in self._tokenizer.apply_chat_template(messages, tokenize=False, **self._variables)
        except Exception:  # a template can raise anything
            return False

    def _text(self, conversation: Conversation, messages: list[Message], prompting: bool = False) -> str:
        if not self._tokenizer.chat_template:
            raise ConfigError(
                f"{conversation.place} is a conversation, and the tokenizer has no chat template. Use an "
                "instruction-tuned model's tokenizer, or set tokenizer.kwargs.chat_template."
            )
        adapted = [dict(message) for message in messages]
        for message in adapted:
            if message["role"] == "developer" and not self._knows_developer:
                message["role"] = "system"
            if isinstance(message["content"], str) and self._takes_only_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        variables = {**self._variables, **(conversation.variables or {})}
        try:
            return self._tokenizer.apply_chat_template(
                adapted,
                tools=conversation.tools,
                tokenize=False,
                add_generation_prompt=prompting,
                **variables,
            )
        except Exception as failure:  # a template can raise anything
            raise DataError(
                f"{conversation.place}: the chat template refuses it ({type(failure).__name__}: {failure})."
            ) from failure


def set_template_defaults(tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, object]) -> None:
    """Write the variables into the template, so that whoever loads it renders it as the run did."""
    # transformers renders no line break after a tag.
    lines = "".join(
        f"{{% set {name} = {name} | default({value!r}) %}}\n" for name, value in variables.items()
    )
    template = tokenizer.chat_template
    if isinstance(template, dict):
        tokenizer.chat_template = {name: lines + text.removeprefix(lines) for name, text in template.items()}
    elif template:
        tokenizer.chat_template = lines + template.removeprefix(lines)
