"""Chat templates that a GGUF only names. Each writes the text that llama.cpp's built-in format of that name does.

There is one exception. llama.cpp writes a tool's result as a turn of Mistral's assistant, and here it is the user's.
"""

_CHATML = r"""
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}"""

# Before v7, a system prompt lies inside the user's turn.
_EARLY_MISTRAL = r"""
{%- for message in messages %}
    {%- if loop.first or loop.previtem.role == 'assistant' %}
        {{- before_tag + '[INST]' + before_text }}
    {%- endif %}
    {%- if message.role == 'system' %}
        {{- message.content + '\n\n' }}
    {%- elif message.role == 'assistant' %}
        {{- before_text + message.content.strip(stripped) + '</s>' }}
    {%- else %}
        {{- message.content + before_tag + '[/INST]' }}
    {%- endif %}
{%- endfor %}"""

_MISTRAL_V7 = r"""
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {{- '[SYSTEM_PROMPT]' + before_text + message.content + '[/SYSTEM_PROMPT]' }}
    {%- elif message.role == 'assistant' %}
        {{- before_text + message.content + '</s>' }}
    {%- else %}
        {{- '[INST]' + before_text + message.content + '[/INST]' }}
    {%- endif %}
{%- endfor %}"""


def _with_constants(template: str, **constants: str) -> str:
    return "".join(f"{{% set {name} = {value!r} %}}" for name, value in constants.items()) + template


NAMED_TEMPLATES = {
    "chatml": _CHATML,
    "mistral-v1": _with_constants(_EARLY_MISTRAL, before_tag=" ", before_text=" ", stripped=""),
    "mistral-v3": _with_constants(_EARLY_MISTRAL, before_tag="", before_text=" ", stripped=" \t\n\r\v\f"),
    "mistral-v3-tekken": _with_constants(_EARLY_MISTRAL, before_tag="", before_text="", stripped=""),
    "mistral-v7": _with_constants(_MISTRAL_V7, before_text=" "),
    "mistral-v7-tekken": _with_constants(_MISTRAL_V7, before_text=""),
}
