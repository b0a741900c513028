"""The lab models' tokenizers and chat templates. Each word and each run of marks is one token.

The templates are ours, in the markup of each family, and refuse what its own template refuses.
"""

import functools
import json
from dataclasses import dataclass

# The real vocabularies have 128,000 to 200,000 entries. What matters is to be over 100,000, where
# transformers 4.57.3 asks the hub about the model.
LARGE, SMALL = 100_500, 32

JSON_CALL = """{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}"""
XML_CALL = """<function={{ call.function.name }}>
{% for name, value in call.function.arguments | items %}
<parameter={{ name }}>{{ value }}</parameter>
{% endfor %}
</function>"""
CHATML = """\
{% if tools %}<|im_start|>system
Call these inside <tool_call></tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages if message.role in ("system", "user", "assistant", "tool") %}
<|im_start|>{{ message.role }}
{{ message.content }}
{% for call in message.tool_calls or () %}
<tool_call>CALL</tool_call>
{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
OPENING{% endif %}"""
MAY_THINK = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
BEGINS_THINKING = "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}"
LLAMA_3 = """\
{{ bos_token }}{% if tools %}Answer with one of these as JSON: {{ tools | tojson }}{% endif %}
{% for message in messages %}
{% if (message.tool_calls or ()) | length > 1 %}
{{ raise_exception("This model only supports single tool-calls at once!") }}
{% endif %}
<|start_header_id|>{{ message.role }}<|end_header_id|>{{ message.content }}<|eot_id|>
{% endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}"""
HARMONY = """\
{% for message in messages %}
<|start|>{{ message.role }}<|message|>{{ message.content }}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}"""
PLAIN = """\
{% for message in messages %}{{ message.role }} {{ message.content }}{{ eos_token }}{% endfor %}"""


@dataclass(frozen=True)
class Family:
    size: int
    marks: str  # its special tokens. The first begins a text, and the last ends it
    template: str

    @property
    def config(self) -> dict[str, str]:
        first, *_, last = self.marks.split()
        names = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": self.template}
        return names | {"bos_token": first, "eos_token": last}

    @functools.cached_property
    def tokenizer(self) -> bytes:
        marks = self.marks.split()
        words = [*marks, "<unk>", *(f"{n:x}" for n in range(self.size - len(marks) - 1))]
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        vocabulary = {word: number for number, word in enumerate(words)}
        document = {
            "version": "1.0",
            "added_tokens": [
                {"id": number, "content": mark, "special": True} | plain
                for number, mark in enumerate(marks)
            ],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
        }
        return json.dumps(document, separators=(",", ":")).encode()


def _qwen(call: str, opening: str) -> Family:
    template = CHATML.replace("CALL", call).replace("OPENING", opening)
    return Family(LARGE, "<|im_start|> <|im_end|>", template)


FAMILIES = {
    "qwen3": _qwen(JSON_CALL, MAY_THINK),
    "qwen3-coder": _qwen(XML_CALL, ""),
    "qwen3.5": _qwen(XML_CALL, BEGINS_THINKING),
    "llama3": Family(
        LARGE, "<|begin_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|>", LLAMA_3
    ),
    "gpt-oss": Family(LARGE, "<|start|> <|message|> <|end|>", HARMONY),
    "llama2": Family(SMALL, "<s> </s>", PLAIN),
}
