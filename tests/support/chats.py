"""Chat templates with the habits of published ones, and a lossless tokenizer to go with them."""

import json

from tokenizers import processors

from tests.support.texts import byte_tokenizer

_CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
_TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}" + _CALLS + "<|end|>\n{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_EOS = "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"

TEMPLATES = {
    "chatml": _TOOLS + _TURNS + _PROMPT,
    "with-bos": "{{ bos_token }}" + _TURNS + _PROMPT,
    "no-generation-prompt": _TURNS,
    "closed-by-eos": _TURNS + _PROMPT + _EOS,
    "last-turn-ends-otherwise": _TURNS.replace(
        "<|end|>", "{{ eos_token if loop.last and m.role == 'assistant' else '<|end|>' }}"
    )
    + _PROMPT,
    "no-end-of-turn": _TURNS.replace("<|end|>", "{{ '' }}") + _PROMPT + _EOS,
    "system-moves-to-last-question": "{% for m in messages[1:] %}{% if m.role == 'user' %}[Q]"
    "{% if loop.last %}{{ messages[0].content }}{% endif %}{{ m.content }}[/Q]"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}",
}


def chat_tokenizer(template="chatml"):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = TEMPLATES.get(template, template)
    return tokenizer


def turns(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": content} for index, content in enumerate(contents)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
