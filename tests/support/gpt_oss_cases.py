"""gpt-oss with a feature left out, and in other forms. tests/oracles/cases.py checks them."""

import numpy as np

import tiny
from changes import as_folder, as_gguf, edit, fill, setting
from gpt_oss import COMMON, yarn
from relatives_cases import without

FULL, SLIDING = "full_attention", "sliding_attention"
ABLATIONS = {
    "sinks": ("gpt-oss-odd", fill("sinks", -100)),
    "a sink for each head": ("gpt-oss-odd", edit("sinks", lambda sinks: np.roll(sinks, 1))),
    "windows": ("gpt-oss-odd", setting(layer_types=3 * [FULL])),
    "full attention": ("gpt-oss-odd", setting(layer_types=3 * [SLIDING])),
    "the list of layers": ("gpt-oss-odd-swiglu", without("layer_types")),
    "YaRN": ("gpt-oss-odd", setting(**yarn(factor=1.0))),
    "truncation": ("gpt-oss-odd", setting(**yarn(truncate=False))),
    "no truncation": ("gpt-oss-odd-swiglu", setting(**yarn())),
    "attention's biases": ("gpt-oss-odd", fill(r"self_attn.*bias", 0)),
    "the router's bias": ("gpt-oss-odd", fill(r"router\.bias", 0)),
    "the bias of gate and up": ("gpt-oss-odd", fill("gate_up_proj_bias", 0)),
    "the bias of down": ("gpt-oss-odd", fill("down_proj_bias", 0)),
    "the order of gate and up": ("gpt-oss-odd", edit("gate_up", lambda w: np.roll(w, 1, -1))),
    "the clamp": ("gpt-oss-odd", setting(swiglu_limit=1e6)),
    "a limit of its own": ("gpt-oss-odd-swiglu", without("swiglu_limit")),
    "an alpha of its own": ("gpt-oss-odd-swiglu", without("swiglu_alpha")),
    "the other experts": ("gpt-oss-moe", setting(num_experts_per_tok=1)),
}

NEWER_ROPE = yarn()["rope_scaling"] | {"rope_theta": COMMON["rope_theta"]}
FORMS = {
    "with its layers listed": (
        "gpt-oss-odd",
        as_folder(setting(layer_types=[SLIDING, FULL, SLIDING]), without("swiglu_limit")),
    ),
    "as transformers 5 saves it": (
        "gpt-oss-odd",
        as_folder(without("rope_scaling", "rope_theta"), setting(rope_parameters=NEWER_ROPE)),
    ),
    "GGUF with a list of windows": (
        "gpt-oss-odd",
        as_gguf(metadata={"gpt-oss.attention.sliding_window_pattern": [True, False, True]}),
    ),
}

HARMONY_TOKENS = ["<|start|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|end|>"]
HARMONY_TOKENS += ["<|call|>", "<|return|>"]
HARMONY = (
    "{% for tool in tools or [] %}"
    "<|start|>developer<|message|>{{ tool.function | tojson }}<|end|>{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% for call in m.tool_calls or [] %}"
    "<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant"
    " to=functions.{{ call.function.name }}<|channel|>commentary json<|message|>"
    "{{ call.function.arguments | tojson }}<|call|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def harmony_vocabulary(template: str = HARMONY) -> tiny.Vocabulary:
    vocabulary = tiny.byte_level(b"analysis")
    vocabulary.tokens += HARMONY_TOKENS
    vocabulary.template = template
    return vocabulary
