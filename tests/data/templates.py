"""Small chat templates with the habits of published ones, on a tokenizer over bytes."""

from types import SimpleNamespace

from specloop.data.template import end_of_turn_ids
from specloop.target.tiny import tiny_tokenizer

_ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_EACH = "{% for m in messages %}<|start|>{{ m.role }}\nBODY<|end|>\n{% endfor %}"

PLAIN = _EACH.replace("BODY", "{{ m.content }}") + _ASK

# Reasoning is kept only after the last user message. A variable turns it off with an empty block.
THINKING = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    + _EACH.replace(
        "BODY",
        "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content if m.content is string else '' }}"
        "{% for call in m.tool_calls %}<call>{{ call.function.name }}"
        "{{ call.function.arguments | tojson }}{% endfor %}",
    )
    + "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)

# The prompt opens the reasoning, and every reply loses it.
CUTTING = _EACH.replace("BODY", "{{ m.content.split('</think>')[-1] }}") + _ASK.replace("\n", "\n<think>\n")

# The prompt holds an empty block that no reply has.
PREFILLING = PLAIN.replace("assistant\n", "assistant\n<think></think>")

# The system message moves to the last user message, and is lost once that is answered.
MOVING = (
    "{% for m in messages if m.role != 'system' %}<|start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}<|end|>\n{% endfor %}" + _ASK
)

# Only the last reply has its reasoning, and a token of its own at the end.
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role != 'assistant' %}<|text|>{{ m.content }}<|end|>"
    "{% elif '<|channel|>' in m.content %}{{ raise_exception('a channel in the content') }}"
    "{% elif loop.last and not add_generation_prompt %}"
    "{% if m.thinking %}<|channel|>plan<|text|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "<|channel|>say<|text|>{{ m.content }}<|stop|>{% else %}<|channel|>say<|text|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

PARTS_ONLY = _EACH.replace("BODY", "{% for part in m.content %}{{ part.text }}{% endfor %}") + _ASK

TEXT_ARGUMENTS = PLAIN.replace(
    "{{ m.content }}", "{{ m.content }}{% for call in m.tool_calls %}{{ 'f' + call.function.arguments }}{% endfor %}"
)

DATED = "{% if strftime_now is defined %}{% set form = '%-d %B %Y' %}{{ strftime_now(form) }}{% endif %} " + PLAIN


def tokenizer_with(template):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|channel|>", "<|text|>", "<|stop|>", "<|eos|>"]})
    tokenizer.eos_token, tokenizer.chat_template = "<|eos|>", template
    return tokenizer


def target_with(template):
    """What the chat path reads of a target."""
    tokenizer = tokenizer_with(template)
    return SimpleNamespace(
        name="toy", tokenizer=tokenizer, vocab_size=len(tokenizer), eos_ids=end_of_turn_ids(tokenizer)
    )


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(arguments):
    return assistant(None, tool_calls=[{"type": "function", "function": {"name": "add", "arguments": arguments}}])


SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "content": "3"}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": "integer"}}}]
