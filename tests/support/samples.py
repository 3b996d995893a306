"""Inputs that the tests share with the script that records what transformers makes of them."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

TEXTS = [
    "",
    "Hello, world!",
    "  two spaces,\ta tab\r\nand 12345 digits\n\n\n",
    "She'd've said: «déjà vu» \u2014 日本語のテキスト, 🦀🦀 and 한국어.",
    "def f(x):\n    return x ** 2  # a < b <| c",
    "ends with <",
]

CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "\n\n  Leading space, and é 🦀"},
        {"role": "assistant", "content": "Is 1 < 2? <"},
        {"role": "user", "content": "trailing space  \n"},
    ],
]

TEMPLATE_MESSAGES = [
    {"role": "user", "content": " <b>'é' & \"x\"</b> ", "extra": {"z": 1, "a": [1.5, None, True]}},
    {"role": "assistant", "content": "second"},
]

TEMPLATES = {
    "tojson": "{{ messages | tojson }} {{ messages[0].extra | tojson(indent=2) }}"
    "{{ messages[0] | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
    "slices": "{% for m in messages[::-1] %}{{ m.content.strip()[::-1] }};{% endfor %}",
    "generation": "{% set x = 1 %}{% for m in messages %}{% generation %}{% set x = 2 %}"
    "{{ m.content }}{% endgeneration %}{{ x }}{% endfor %}",
    "whitespace": "  {% for m in messages %}\n    {% if loop.first %}\n{{ m.role }}\n"
    "    {% endif %}\n  {% endfor %}\nend\n",
    "loop controls": "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}"
    "{% if m.role == 'user' %}{% continue %}{% endif %}{% break %}{% endfor %}{{ ns.n }}",
    "variables": "{{ bos_token }}{{ eos_token }} {{ add_generation_prompt }} {{ tools is none }} "
    "{{ missing is defined }}{{ missing }}",
    "strftime_now": "{{ strftime_now('%Y-%m') | length }} {{ strftime_now('%%') }}",
}

STORY = (
    "Before there were candles in every house, people made their lights from rushes. They cut the "
    "stems in summer, peeled them, and drew the pith through melted fat. A rush as long as an arm "
    "burned for about half an hour, held at a slant in an iron clip. It gave enough light to sew "
    "by, and it cost next to nothing, so that even the poorest family could afford a long evening."
)
# A window and a stride.
WINDOWS = [(300, 300), (64, 64), (200, 50), (2, 1)]
GUIDED_PROMPT = list(range(40, 75))
# A scale, a negative prompt and a repeat penalty.
GUIDANCE = [(1.5, [9, 8, 7], 1.0), (4.0, list(range(100, 160)), 1.5), (2.0, None, 1.0)]
