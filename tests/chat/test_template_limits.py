"""The limits on chat templates, and on what goes into them."""

import itertools
import json
import re
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import template_cases as cases
from rushlight import Model, Tokenizer
from rushlight._chat import jinja, sizes
from rushlight._chat.budget import BASE_STEPS, Budget

USER = [{"role": "user", "content": "hi"}]

# Renders each hostile template with 256 MiB more address space than the imports took.
CAPPED = """
import json, resource, sys
sys.path.insert(0, sys.argv[1])
import psutil, template_cases
from rushlight._chat.jinja import render
cap = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name, (source, _) in template_cases.HOSTILE.items():
    try:
        outcome = f"rendered {len(render(source, {}))}"
    except ValueError as error:
        outcome = str(error)
    print(json.dumps([name, outcome]), flush=True)
"""


@pytest.fixture(scope="module")
def outcomes():
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on address space")
    command = [sys.executable, "-c", CAPPED, Path(cases.__file__).parent]
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=600, check=False)
    return dict(map(json.loads, run.stdout.splitlines()))


@pytest.fixture(scope="module")
def with_template(model_file):
    core = Tokenizer.load(model_file)._core
    return lambda source: Tokenizer(core, source)


def nested(value, levels):
    for _ in range(levels):
        value = [value]
    return value


def tool(default):
    schema = {"type": "object", "default": default}
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


@pytest.mark.parametrize("name", cases.HOSTILE)
def test_a_hostile_template_meets_a_limit_under_a_memory_cap(outcomes, name):
    assert re.search(cases.HOSTILE[name][1], outcomes.get(name, "the process died"))


@pytest.mark.parametrize("source", cases.ORDINARY)
def test_the_budget_changes_no_result(source):
    expected = cases.plain_jinja().from_string(source).render(cases.VARIABLES)
    assert jinja.render(source, cases.VARIABLES) == expected


def test_a_model_goes_on_after_its_template_met_a_limit(model_file):
    source = "{{ 9**(9**9) if messages[0].content == 'hi' else 'fine' }}"
    with Model.load(model_file, chat_template=source) as model:
        with pytest.raises(ValueError, match="integer of more than 16,384 bits"):
            model.generate(USER, max_tokens=1)
        assert model.detokenize(model.tokenize([{"role": "user", "content": "ho"}])) == "fine"


def test_a_limit_is_not_tried_again_with_other_forms_of_the_chat(with_template, monkeypatch):
    budgets = []
    monkeypatch.setattr(jinja, "Budget", lambda *it: budgets.append(Budget(*it)) or budgets[-1])
    with pytest.raises(ValueError, match="needs more than"):
        with_template("{{ 'a' * 10**9 }}").encode_chat(USER, tools=cases.tools(1))
    assert len(budgets) == 1


def test_a_source_that_is_refused_is_compiled_once():
    jinja._compile.cache_clear()
    for _ in range(3):
        with pytest.raises(ValueError, match="nested too deeply; load the model with"):
            jinja.render("{{ 1" + "+1" * 300 + " }}", {})
    assert jinja._compile.cache_info().misses == 1


def test_2000_messages_pass_under_a_template_that_is_quadratic_in_them():
    source = "{% for m in messages %}{% for _ in messages %}{% endfor %}.{% endfor %}"
    budget = Budget(variables := {"messages": [{}] * 2000})
    assert jinja.render(source, variables, budget) == "." * 2000
    assert budget.steps > BASE_STEPS


def test_a_template_may_search_all_calls_for_each_result():
    source = """{% for result in messages if result.role == 'tool' %}{% set ns = namespace(at=0) %}
        {% for m in messages %}{% for call in m.tool_calls %}
        {% if call.id == result.tool_call_id %}{{ ns.at }},{% endif %}{% set ns.at = ns.at + 1 %}
        {% endfor %}{% endfor %}{% endfor %}"""
    # Without the steps that any template gets, a short chat stands for a long one.
    budget = Budget(variables := {"messages": cases.calls(20, 15)})
    budget.max_steps -= BASE_STEPS
    assert jinja.render(source, variables, budget) == "".join(f"{at}," for at in range(300))


def test_memory_that_a_template_has_dropped_does_not_count():
    source = cases.grown("ns.x ~ messages[i].content", 2000) + "{{ ns.x }}"
    budget = Budget(variables := {"messages": [{"content": "a" * 200}] * 2000})
    assert jinja.render(source, variables, budget) == "a" * 400_000
    assert 10 * budget.max_memory < sum(200 * count for count in range(2000))


def test_threads_that_share_a_template_have_their_own_budgets():
    def steps(count):
        budget = Budget({})
        jinja.render(cases.grown("ns.x + 1", "count", "0"), {"count": count}, budget)
        return budget.steps

    counts = [20_000, 30_000, 40_000, 50_000]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(steps, counts)) == list(map(steps, counts))


@pytest.mark.parametrize(("levels", "cause"), [(300, "tools is nested more"), (240, "more than")])
def test_a_deep_and_wide_schema_is_refused_before_it_is_indented(with_template, levels, cause):
    tokenizer = with_template("<tool_call>{{ tools|tojson(indent=4) }}")
    tools = tool(nested([0] * 80_000, levels))
    assert tokenizer.encode_chat(USER, tools=tool(nested(0, 240)))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            tokenizer.encode_chat(USER, tools=tools)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def shared_tree():
    tree = []
    for _ in range(100):
        tree = [tree, tree]
    return tree


def cycle():
    value = {}
    value["self"] = [value]
    return value


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (shared_tree, "more than 4,194,304 values"),
        (cycle, "contains itself"),
        (lambda: nested(0, 100_000), "nested more than 256 levels"),
        (lambda: [deep := nested(0, 200), nested(deep, 200)], "nested more than 256 levels"),
        (lambda: ["a" * 2**20] * 2**10, "more than 67,108,864 characters"),
    ],
)
def test_input_that_would_expand_is_refused_by_name(with_template, make, cause, special):
    encode, value = with_template("a").encode_chat, make()
    with pytest.raises(ValueError, match=f"template_args.*{cause}"):
        encode(USER, special=special, template_args={"a": value})
    with pytest.raises(ValueError, match=f"tools.*{cause}"):
        encode(USER, special=special, tools=tool(value))
    with pytest.raises(ValueError, match=rf"messages\[1\].*{cause}"):
        encode([*USER, {"role": "user", "content": value}], special=special)


def test_the_arguments_of_a_call_are_checked_once_they_are_parsed(with_template):
    call = {"name": "f", "arguments": json.dumps({"a": nested(0, 600)})}
    with pytest.raises(ValueError, match=r"messages\[0\] is nested more than 256 levels"):
        with_template("a").encode_chat([{"role": "assistant", "tool_calls": [call]}])


def test_endless_messages_are_refused(with_template, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_VALUES", 1000)
    with pytest.raises(ValueError, match="more than 1,000 values"):
        with_template("a").encode_chat(itertools.repeat(USER[0]))
