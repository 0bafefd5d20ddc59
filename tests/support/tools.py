"""Chat templates with several syntaxes of tool calls, and a tiny model that follows a script."""

from contextlib import contextmanager

import pytest
from transformers import AutoTokenizer

from omnistage.workers.text.output.generation import Generation
from tests.support.text import SMALL_VOCAB, save_tiny, tokenizer_folder

SPECIAL = ["<|call|>", "<|/call|>", "<|q|>", "<|thought|>", "<|/thought|>"]
_EACH = "{% for key, value in call.function.arguments.items() %}"
_JSON = "{{ call.function.arguments | tojson }}"
# For each syntax: what opens the calls, one call, what separates two, and what closes them.
_SYNTAXES = {
    "tagged": (
        "",
        '<use>\n{"tool": "{{ call.function.name }}", "with": ' + _JSON + "}\n</use>",
        "\n",
        "",
    ),
    "bare": ("", '{"name": "{{ call.function.name }}", "parameters": ' + _JSON + "}", None, ""),
    "listed": (
        "[CALLS][",
        '{"name": "{{ call.function.name }}", "args": ' + _JSON + ', "id": "{{ call.id }}"}',
        ", ",
        "]",
    ),
    "joined": ("", "<|call|>{{ call.function.name + ':' + call.function.arguments }};", "", ""),
    "xml": (
        "",
        '<invoke name="{{ call.function.name }}">' + _EACH + '<arg name="{{ key }}">'
        "{{ value if value is string else value | tojson }}</arg>{% endfor %}</invoke>",
        "\n",
        "",
    ),
    "delimited": (
        "",
        "<|call|>{{ call.function.name }}(" + _EACH + "{{ key }}:"
        "{{ '<|q|>' + value + '<|q|>' if value is string else value | tojson }}"
        "{{ ',' if not loop.last }}{% endfor %})<|/call|>",
        "",
        "",
    ),
    "python": (
        "<|call|>[",
        "{{ call.function.name }}(" + _EACH + "{{ key }}={{ value | tojson }}"
        "{{ ', ' if not loop.last }}{% endfor %})",
        ", ",
        "]<|/call|>",
    ),
}


def _template(start, call, between, end):
    refusal = "{{ raise_exception('one call at a time') }}"
    return (
        "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}: {{ message.content }}"
        f"{{% for call in message.tool_calls or [] %}}{{% if loop.first %}}{start}{{% else %}}"
        f"{refusal if between is None else f'{{{{ {between!r} }}}}'}{{% endif %}}{call}"
        f"{{% if loop.last %}}{end}{{% endif %}}{{% endfor %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
    )


TEMPLATES = {name: _template(*parts) for name, parts in _SYNTAXES.items()}


def save_caller(folder, syntax=None, response_template=None):
    """Save a random model with a syntax's template, or else with SmolLM2's, which has none."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder(SMALL_VOCAB))
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATES.get(syntax, syntax or tokenizer.chat_template)
    tokenizer.response_template = response_template

    def edit(model):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.generation_config.sequence_bias = [[[len(tokenizer) - 2], -100.0]]  # No <think>.

    save_tiny("Qwen3", folder, edit, SMALL_VOCAB)
    tokenizer.save_pretrained(folder)
    return str(folder), tokenizer


@contextmanager
def saying(tokenizer, text):
    """Make every inline text stage prefer the tokens of `text`, and then its end token.

    Yields the list of the prompts that it reads."""
    script, prompts = tokenizer(text, add_special_tokens=False).input_ids, []
    restrict = Generation.restrict

    def prefer(self, logits):
        made = len(self.sequence.tokens) - self.sequence.prompt_length
        if not made:
            prompts.append(self.sequence.prompt_text)
        logits[script[made] if made < len(script) else tokenizer.eos_token_id] += 1000
        restrict(self, logits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Generation, "restrict", prefer)
        yield prompts


def function(name, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": [*required]}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


WEATHER = function("weather", ["city"], city={"type": "string"}, days={"type": "integer"})
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
