"""Conversations for tests, and their rows with no cluster."""

import tokenmill

IGNORED = -100
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "SCHEMA of the weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "SCHEMA of a city"}},
            "required": ["city"],
        },
    },
}
# It writes tools, calls and reasoning, and drops the reasoning of all but the last turn.
TEMPLATE = """{%- if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content and loop.last %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content | trim if message.content }}
{%- for call in message.tool_calls or [] %}<call>{{ call.function.name }}{{ call.function.arguments | tojson }}</call>
{%- endfor %}{{ signature }}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(number, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "weather", "arguments": arguments}}


def result(number):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call0000{number}", "content": f"RESULT {number}"}


def streamed(source, tokenizer, **settings):
    """The rows that `tokenize` would write. A list is taken for records."""
    records = iter(source) if isinstance(source, list) else source
    loader = tokenmill.stream(records, tokenizer=tokenizer, batch_size=None, **settings)
    return [
        {name: value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()} for row in loader
    ]


def trained(tokenizer, row):
    """The text of each run of trained tokens."""
    runs = [[]]
    for token, label in zip(row["input_ids"], row["labels"], strict=True):
        assert label in (token, IGNORED)
        runs[-1].append(token) if label != IGNORED else runs.append([])
    return [tokenizer.decode(run) for run in runs if run]
