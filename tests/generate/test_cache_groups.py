"""The prefix cache, drafting, preemption and memory, in models with windows and recurrent state."""

import random
from contextlib import ExitStack
from itertools import islice

import pytest

from families import family
from rushlight import Model, _core

# Equal logprobs show that the logits have the same bits.
EXACT = {"max_tokens": 8, "ignore_eos": True, "seed": 3, "logprobs": 3}
PAGE, WINDOW = 32, 40
OPENING = "<|im_start|>assistant\n"
# Like Qwen3.5's, it opens a reply with a tag for reasoning, which earlier replies don't have.
DROPS_REASONING = (
    "{% if messages[-1].role == 'system' %}{{ raise_exception('no user query') }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}" + OPENING + "<think>\n{% endif %}"
)
WINDOWED = ["mistral-window", "gemma3", "gemma4-e"]
each_family = pytest.mark.parametrize("name", [*WINDOWED, "qwen35", "lfm3"])
each_device = pytest.mark.parametrize("device", ["cpu", "candle-cpu"])


@pytest.fixture
def load(tmp_path):
    with ExitStack() as stack:

        def load(name, **options):
            path = tmp_path / name
            path = path if path.exists() else family(name).write_folder(path)
            options = {"context_length": 1024, "threads": 1} | options
            return stack.enter_context(Model.load(path, **options))

        yield load


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 259), k=count)


def cached(model, prompt, **options):
    """The tokens that a request reuses, once its reply has been held against a cold run's."""
    before = model.stats().prefill_tokens
    reply = model.generate(prompt, **EXACT | options)
    usage = reply.usage
    assert model.stats().prefill_tokens - before == usage.prompt_tokens - usage.cached_tokens
    cold = model.generate(prompt, **EXACT | options | {"cache_salt": f"{before}", "snapshot": None})
    assert (cold.usage.cached_tokens, cold) == (0, reply)
    return usage.cached_tokens


def least_memory(model):
    return sum(group.bytes for group in model.info.cache_groups)


def test_each_group_is_listed_with_its_layers(load):
    def groups(name):
        info = load(name).info
        listed = sorted(layer for group in info.cache_groups for layer in group.layers)
        assert listed == list(range(info.layers))
        assert sum(group.bytes_per_token for group in info.cache_groups) == info.kv_bytes_per_token
        return [(group.kind, group.window) for group in info.cache_groups]

    assert groups("qwen3") == [("full", None)]
    assert groups("mistral-window") == [("window", WINDOW)]
    assert groups("qwen35") == [("recurrent", None), ("full", None)]
    assert groups("lfm3") == [("recurrent", None), ("full", None), ("window", WINDOW)]
    assert groups("gpt-oss-moe") == [("window", WINDOW), ("full", None)]
    assert groups("gemma4-e") == [("window", WINDOW), ("full", None), ("shared", None)]
    assert load("gemma3").info.cache_groups[1].layers == (5,)


@each_family
def test_each_turn_of_a_chat_reuses_all_up_to_the_last_replys_opening(load, name):
    model, messages, reusable = load(name, chat_template=DROPS_REASONING), [], 0
    for turn in range(6):
        messages.append({"role": "user", "content": "Why? " * (1 + 9 * (turn % 2))})
        assert cached(model, messages, max_tokens=60) >= reusable
        reusable = len(model.tokenize(messages)) - len(model.tokenize("<think>\n"))
        messages.append({"role": "assistant", "content": f"Answer {turn}."})


def test_a_chat_that_the_caller_has_rendered_reuses_all_before_the_last_reply(load):
    model, messages = load("qwen35", chat_template=DROPS_REASONING), []
    messages.append({"role": "user", "content": "Why? " * 20})
    first = model.tokenize(messages)
    model.generate(first, **EXACT)
    messages += [{"role": "assistant", "content": "Because."}, {"role": "user", "content": "Oh?"}]
    assert cached(model, model.tokenize(messages)) == len(first) - len("assistant\n<think>\n")


def test_a_system_prompt_is_saved_though_the_template_demands_a_user(load):
    model, system = (
        load("qwen35", chat_template=DROPS_REASONING),
        {"role": "system", "content": "Hi"},
    )
    saved = model.prefill([system], cache_salt="maker")
    assert model.detokenize(saved.tokens).endswith("Hi<|im_end|>\n<|im_start|>user\n")
    assert cached(model, [system, {"role": "user", "content": "?"}], snapshot=saved) == len(
        saved.tokens
    )


@each_family
def test_the_third_of_three_prompts_with_one_start_reuses_it(load, name):
    model = load(name, context_length=3100)
    for ending in (3, 4):
        model.generate(tokens(3000) + [ending] * 10, **EXACT)
    assert cached(model, tokens(3000) + [5] * 10) >= 2950


@each_family
def test_the_same_prompt_reads_at_most_a_page_again_and_a_shorter_one_is_right(load, name):
    model = load(name)
    assert cached(model, tokens(300)) == 0
    assert cached(model, tokens(300)) >= 300 - PAGE
    assert cached(model, tokens(200)) == (199 if name in WINDOWED else 0)
    assert cached(model, tokens(200)) == 199


@each_family
def test_a_prompt_that_goes_on_from_a_reply_reuses_it(load, name):
    model = load(name)
    reply = model.generate(tokens(50), **EXACT | {"max_tokens": 100})
    assert cached(model, tokens(50) + reply.tokens + [5]) == 50 + 99


@each_device
@pytest.mark.parametrize("name", ["qwen35", "gemma4-e", "lfm3"])
def test_drafts_that_are_rejected_after_any_number_of_tokens_change_nothing(load, name, device):
    # How many tokens are worth drafting depends on the kernels, and is the same for these two.
    kernels = "avx2" if "avx2" in _core.available_kernels() else "scalar"
    plain = load(name, drafting=False, device=device)
    drafting = load(name, device=device, kernels=kernels)
    # With only two likely tokens a random model often repeats itself, for a while.
    options = {"logit_bias": dict.fromkeys([100, 101], 30.0), "max_tokens": 6, "ignore_eos": True}
    outcomes = set()
    for seed in range(150 if device == "cpu" else 25):
        prompt = random.Random(seed).choices([100, 101], [9, 1], k=40)
        ask = options | {"seed": seed, "logprobs": 1, "temperature": 2.0, "grammar": None}
        before, reply = drafting.stats(), drafting.generate(prompt, **ask)
        after, expected = drafting.stats(), plain.generate(prompt, **ask)
        accepted = after.accepted_tokens - before.accepted_tokens
        if after.drafted_tokens - before.drafted_tokens > accepted:
            outcomes.add(accepted)
        if device == "cpu":
            assert reply == expected
        else:
            logprobs = [[it.logprob for it in each.logprobs] for each in (reply, expected)]
            assert logprobs[0] == pytest.approx(logprobs[1], abs=0.02)
    assert outcomes >= {0, 1, 3} if device == "cpu" else len(outcomes) > 1


@each_family
def test_preempted_and_guided_requests_equal_their_solo_runs(load, name):
    roomy = load(name, context_length=256, drafting=False)
    tight = load(name, context_length=256, kv_memory=least_memory(roomy))
    asks = [EXACT | {"max_tokens": 150, "seed": seed} for seed in range(4)]
    asks[1] |= {"guidance_scale": 2.0, "negative_prompt": tokens(9, 9), "max_tokens": 20}
    streams = [tight.stream(tokens(60, it["seed"]), **it).start() for it in asks]
    # Streams that are read in turn lose their memory to one another.
    for stream in streams * 2:
        list(islice(stream, 70))
    replies = [stream.result() for stream in streams]
    assert replies == [roomy.generate(tokens(60, it["seed"]), **it) for it in asks]
    stats = tight.stats()
    # Besides the prompts and the negative one, something was computed again.
    assert stats.prefill_tokens > stats.prompt_tokens + 9
    assert stats.kv_bytes + stats.cache_bytes <= tight.info.kv_memory


@each_family
def test_four_choices_of_one_prompt_read_it_once_and_equal_their_solo_runs(load, name):
    model, solo = load(name), load(name, drafting=False)
    asks = [EXACT | {"seed": seed} for seed in range(4)]
    streams = [model.stream(tokens(300), **ask).start() for ask in asks]
    replies = [stream.result() for stream in streams]
    assert model.stats().prefill_tokens <= 300 + 3 * PAGE
    assert replies == [solo.generate(tokens(300), cache_salt=f"{it}", **it) for it in asks]


@each_device
@pytest.mark.parametrize("name", WINDOWED)
def test_twenty_windows_deep_a_request_holds_about_one(load, name, device, eventually):
    model = load(name, device=device)
    with model.stream(tokens(20 * WINDOW), ignore_eos=True).start():
        eventually(lambda: model.stats().paused)
        stats = model.stats()
    positions = 20 * WINDOW + stats.generated_tokens
    assert model.info.kv_bytes(positions - 1) <= stats.kv_bytes
    assert (
        stats.kv_bytes <= model.info.kv_bytes(positions) + 2 * PAGE * model.info.kv_bytes_per_token
    )
    assert stats.cache_bytes > 0


@pytest.mark.parametrize("name", WINDOWED)
@pytest.mark.parametrize("keep", [0, 5, 480])
def test_the_least_memory_runs_a_whole_context_and_shifts_it(load, name, keep):
    roomy = load(name, context_length=512)
    assert least_memory(roomy) < 0.75 * 512 * roomy.info.kv_bytes_per_token
    with pytest.raises(ValueError, match=f"needs {least_memory(roomy)}"):
        load(name, context_length=512, kv_memory=least_memory(roomy) - 1)
    tight = load(name, context_length=512, kv_memory=least_memory(roomy))
    ask = EXACT | {"max_tokens": 90, "overflow": "shift", "keep_tokens": keep}
    reply = tight.generate(tokens(500), **ask)
    assert reply.usage.shifted_tokens > 0
    assert reply == roomy.generate(tokens(500), **ask)


def test_a_recurrent_model_refuses_to_shift_by_name(load):
    with pytest.raises(ValueError, match=r'overflow="shift".*recurrent'):
        load("qwen35").generate("a", overflow="shift")
