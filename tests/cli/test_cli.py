"""The command line."""

import io
import json
import os
import re
import subprocess
import sys
from dataclasses import asdict

import httpx
import pytest

import tiny
from adapters import Adapter
from families import family
from platforms import on_posix
from rushlight import Grammar, Model, Snapshot
from rushlight._cli import main
from rushlight._cli.shared import size


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*arguments, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


def turn(role, content):
    return {"role": role, "content": content}


def test_run_prints_the_reply_and_nothing_else_on_stdout(cli, model, model_file):
    flags = ["-n", 20, "--temp", 1.2, "--top-k", 9, "-s", 3, "--ignore-eos", "-l", "40-inf"]
    options = {"max_tokens": 20, "temperature": 1.2, "top_k": 9, "seed": 3, "ignore_eos": True}
    options["logit_bias"] = {40: float("-inf")}
    out, err = cli("run", model_file, "-t", 1, "hi", "--system", "be brief", *flags)
    chat = [turn("system", "be brief"), turn("user", "hi")]
    assert out == model.generate(chat, **options).text + "\n"
    assert f"{model.info.kernels} kernels" in err
    raw = cli("run", model_file, "--raw", "-p", "hi", *flags).out
    assert raw == model.generate("hi", **options).text + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(cli, model_file, tmp_path, encoding):
    flags = ["--raw", "-n", 20, "--temp", 0]
    (path := tmp_path / "é prompt.txt").write_bytes("a\r\né\r\n".encode(encoding))
    clean = cli("run", model_file, "a\né", *flags).out
    assert cli("run", model_file, "-f", path, *flags).out == clean
    assert cli("run", model_file, *flags, stdin=path.read_bytes()).out == clean


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_template_file_reads_the_same_however_it_was_saved(
    cli, model_file, tmp_path, encoding, newline
):
    (path := tmp_path / "é chat.jinja").write_text(tiny.CHATML + "\n", encoding, newline=newline)
    flags = ["run", model_file, "hi", "-n", 20, "-s", 1, "--ignore-eos"]
    assert cli(*flags, "--chat-template-file", path).out == cli(*flags).out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_file_reads_the_same_however_it_was_saved(model_file, tmp_path, encoding):
    (path := tmp_path / "ma clé.txt").write_text("secret \n\n", encoding, newline="\r\n")
    command = [sys.executable, "-m", "rushlight", "serve", model_file, "--port", "0"]
    with subprocess.Popen([*command, "--api-key-file", path], stderr=subprocess.PIPE) as server:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline().decode())[0]
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as http:
                for key, status in [("secret", 200), ("other", 401)]:
                    answer = http.get("/v1/models", headers={"authorization": f"Bearer {key}"})
                    assert answer.status_code == status
        finally:
            server.kill()


def test_run_says_when_the_context_cut_the_reply(cli, model_file):
    assert "context of 32" in cli("run", model_file, "a", "--raw", "-c", 32, "--ignore-eos").err


def test_run_shifts_or_stops_as_n_says(cli, model_file):
    flags = ["run", model_file, "abc", "--raw", "-c", 32, "-s", 1, "--regex", "[a-z]{99}"]
    out, err = cli(*flags, "-n", -2, status=1)
    assert (len(out) < 99, "stopped because" in err) == (True, True)
    runs = [cli(*flags, "-n", -1, "--keep", keep) for keep in (-1, 3, 20)]
    assert all(len(out) == 100 and err.count("tokens are dropped") == 1 for out, err in runs)
    assert runs[0].out == runs[1].out != runs[2].out


def test_a_prompt_cache_is_made_used_and_extended(cli, model_file, tmp_path):
    (path := tmp_path / "prompt").touch()

    def run(prompt, *more, **options):
        return cli("run", model_file, prompt, "--raw", "-n", 5, "-s", 1, *more, **options)

    for prompt, found, kept in [("a" * 50, 0, 50), ("a" * 50, 49, 50), ("a" * 70, 49, 70)]:
        out, err = run(prompt, "--prompt-cache", path)
        assert (out, f"({found} from the cache)" in err) == (run(prompt).out, True)
        assert len(Snapshot.load(path).tokens) == kept
    run("b", "--prompt-cache", path, "--prompt-cache-ro")
    assert len(Snapshot.load(path).tokens) == 70
    path.write_text("my only copy of something")
    assert "not a Rushlight snapshot" in run("a", "--prompt-cache", path, status=1).err
    assert path.read_text() == "my only copy of something"


def test_chat_keeps_and_clears_the_history(cli, model, model_file):
    out = cli("chat", model_file, "--temp", 0, "-n", 8, stdin=b"one\n\ntwo\n/clear\none\n").out
    first = model.generate([turn("user", "one")], temperature=0, max_tokens=8)
    history = [turn("user", "one"), first.message, turn("user", "two")]
    second = model.generate(history, temperature=0, max_tokens=8)
    assert out == f"{first.text}\n{second.text}\n{first.text}\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_chat_reads_a_file_the_same_however_it_was_saved(cli, model_file, encoding):
    flags = ["chat", model_file, "-s", 1, "-n", 12, "--ignore-eos"]
    clean = cli(*flags, stdin="one\né\n".encode()).out
    assert cli(*flags, stdin="one\r\né\r\n".encode(encoding)).out == clean


def test_chat_answers_a_pipe_that_is_still_open(model, model_file):
    command = [sys.executable, "-m", "rushlight", "chat", model_file, "--regex", "[a-z]{9}", "-s1"]
    reply = model.generate([turn("user", "one")], grammar=Grammar.regex("[a-z]{9}"), seed=1)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write("one\r\n".encode("utf-8-sig"))
        process.stdin.flush()
        assert process.stdout.readline().decode().strip() == reply.text


def test_inspect_shows_a_model_even_if_it_cannot_be_run(cli, model, model_file, tmp_path):
    report = json.loads(cli("inspect", model_file, "--json").out)
    assert (report["parameters"], report["supported"]) == (model.info.parameters, True)
    assert report["settings"]["llama.block_count"] == 2

    metadata = {"general.name": "\x1b[2J"}
    path = tiny.Tiny().write_gguf(tmp_path / "m.gguf", "Q4_1", metadata, architecture="other")
    out = cli("inspect", path, "--tensors").out
    assert all(text in out for text in ('"other" is not supported', "Q4_1    263 x 64", r"\x1b[2J"))


def test_bench_reports_each_repetition(cli, model_file):
    report = json.loads(cli("bench", model_file, "-p", 8, "-r", 2, "--streams", 2, "--json").out)
    assert (len(report["prefill"]), len(report["decode"])) == (2, 2)
    assert report["decode_limit"] > 0


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["a", "--temp", "nan"], b"", "temperature"),
        (["-f", "absent.txt"], b"", "absent.txt"),
        (["a", "-p", "b"], b"", "one prompt"),
        ([], b"ok\ncaf\xe9", "not valid UTF-8 at line 2"),
        ([], b"\xef\xbb\xbfok\r\r\xe9", "not valid UTF-8 at line 3"),
        ([], "\u0a0a\r\nok".encode("utf-16")[:-1], "not valid UTF-16 at line 2"),
        ([], "ok".encode("utf-16-le"), "NUL bytes"),
    ],
)
def test_an_error_is_one_line_on_stderr(cli, model_file, arguments, stdin, cause):
    out, err = cli("run", model_file, *arguments, stdin=stdin, status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


@on_posix
def test_a_closed_pipe_ends_the_run_quietly(model_file):
    command = [sys.executable, "-m", "rushlight", "run", model_file, "a", "--ignore-eos"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_run_keeps_to_a_grammar_or_a_schema(cli, model_file, tmp_path):
    (grammar := tmp_path / "yes.gbnf").write_text('root ::= "\\"yes\\""', "utf-16")
    (schema := tmp_path / "yes.json").write_text('{"const": "yes"}', "utf-8-sig")
    for flags in (
        ["--grammar-file", grammar],
        ["--grammar", grammar.read_text("utf-16")],
        ["--json-schema", '{"const": "yes"}'],
        ["--json-schema", schema],
        ["--json-schema-file", schema],
        ["--regex", '"yes"'],
    ):
        assert cli("run", model_file, "hi", *flags).out == '"yes"\n'
    assert (
        "line 1, column 10"
        in cli("run", "absent.gguf", "hi", "--grammar", "root ::= (", status=1).err
    )


def test_a_schemas_properties_may_be_given_an_order(cli, model_file):
    flags = ["--json-schema", '{"const": {"a": 1, "b": 2}}', "--property-order"]
    assert list(json.loads(cli("run", model_file, "hi", *flags, "b").out)) == ["b", "a"]
    assert json.loads(cli("run", model_file, "hi", *flags, "any").out) == {"a": 1, "b": 2}
    assert "needs --json-schema" in cli("run", model_file, "hi", *flags[2:], "any", status=1).err


def test_grammar_check_warns_and_places_mismatches(cli, tmp_path):
    (path := tmp_path / "g.gbnf").write_text('root ::= "a\\n"* "b" | no\nno ::= no\nx ::= "c"')
    out, err = cli("grammar", "check", path)
    assert out.endswith("ok\n")
    assert "`no` can never finish" in err
    assert "`x` is unused" in err
    cli("grammar", "check", path, "--strict", status=1)
    out = cli("grammar", "check", path, "b", "a\nc", "-f", "-", stdin=b"a\r\nb\r\n", status=1).out
    assert out.splitlines() == [
        "text 1: matches",
        'text 2: line 2, column 1, at offset 2: expected "a\\n" or "b", but found \'c\'',
        "stdin: matches",
    ]
    assert "absent.gbnf" in cli("grammar", "check", "absent.gbnf", status=1).err


def test_grammar_sample_prints_sentences_or_near_misses(cli):
    flags = ["grammar", "sample", "json", "-n", 20, "--seed", 1, "--max-size", 30, "--json"]
    texts = [json.loads(line) for line in cli(*flags).out.split("\n")[:-1]]
    assert len(texts) == 20
    assert all(len(text) <= 30 and Grammar.builtin("json").matches(text) for text in texts)
    assert cli(*flags).out == cli(*flags).out
    misses = [json.loads(line) for line in cli(*flags, "--near-misses").out.split("\n")[:-1]]
    assert len(misses) == 20
    assert not any(map(Grammar.builtin("json").matches, misses))
    assert (
        "no small edit"
        in cli("grammar", "sample", "--regex", r"[\s\S]*", "--near-misses", status=1).err
    )


def test_bench_profiles_each_kind_of_operation(cli, tmp_path):
    flags = [
        "bench",
        family("deepseek-v3").write_folder(tmp_path),
        "-p",
        300,
        "-n",
        200,
        "--profile",
    ]
    profile = json.loads(cli(*flags, "-r", 1, "--json").out)["profile"]
    for rows in profile.values():
        limited = [row["operation"] for row in rows if row.get("limit", 0) > 0]
        assert limited == ["products", "experts", "attention", "logits"]
    assert profile.keys() == {"prefill", "decode"}
    assert "on one thread" in cli(*flags, "-r", 1).out


def test_bench_shows_how_speed_scales_with_threads(cli, tmp_path):
    flags = [
        "bench",
        family("qwen3").write_folder(tmp_path),
        "-p",
        300,
        "-n",
        200,
        "-r",
        1,
        "--threads",
    ]
    alone, many = json.loads(cli(*flags, "1,4", "--json").out)
    assert (alone["threads"], many["threads"]) == (1, 4)
    for result in (alone, many):
        assert all(row["fewest_tasks"] >= 2 for row in result["profile"]["decode"][:3])
    header, *rows = cli(*flags, "1,2").out.splitlines()[2:]
    assert header.split()[:3] == ["threads", "prefill/s", "speedup"]
    assert [row.split()[0] for row in rows] == ["1", "2"]
    assert rows[0].split()[2] == "1.00x"
    assert "--threads" in cli(*flags, "2,0", status=1).err


def test_an_ascii_locale_gets_utf_8():
    command = [sys.executable, "-m", "rushlight", "grammar", "sample", "--regex", r"\xe9", "-n1"]
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.check_output(command, env=environment) == f"é{os.linesep}".encode()


def test_convert_and_perplexity_show_what_a_quantization_costs(cli, tmp_path):
    folder, out = tiny.Tiny().write_folder(tmp_path), tmp_path / "out.gguf"
    assert "MB of Q4_0" in cli("convert", folder, out, "Q4_0").err
    (text := tmp_path / "text").write_text("the red fox " * 20, "utf-16")
    with Model.load(out) as model, Model.load(folder) as source:
        expected = model.divergence(source, "the red fox " * 20, window=64)
    report = cli("perplexity", out, "-f", text, "-c", 64, "--reference", folder, "--json").out
    assert json.loads(report) == asdict(expected)
    assert f"perplexity {expected.perplexity:.4f}" in cli("perplexity", out, text, "-c", 64).out
    assert "one file" in cli("convert", folder, status=1).err


def test_embed_prints_a_vector_for_each_line(cli, model, model_file):
    lines = cli("embed", model_file, "--pooling", "last", stdin=b"red\r\nfox\r\n").out.splitlines()
    assert list(map(json.loads, lines)) == model.embed(["red", "fox"], pooling="last").tolist()


def test_llama_cpps_flags_for_steering_work(cli, model_file, tmp_path):
    lora = Adapter(tiny.Tiny(), ["v_proj"]).write_gguf(tmp_path / "lora.gguf")
    (negative := tmp_path / "negative").write_text("be rude\n")
    flags = ["--lora-scaled", f"{lora}:2", "--rope-scale", 2, "--rope-freq-base", 500]
    flags += ["--cfg-scale", 3, "--cfg-negative-prompt-file", negative]
    flags += ["--mirostat", 2, "--mirostat-ent", 3, "-s", 1, "-n", 20]
    options = {"guidance_scale": 3, "mirostat": 2, "mirostat_tau": 3, "seed": 1, "max_tokens": 20}
    ask = turn("user", "hi")
    with Model.load(model_file, lora=(lora, 2), rope_freq_scale=0.5, rope_freq_base=500) as model:
        run, chat = (
            model.generate([ask], negative_prompt=other, **options).text + "\n"
            for other in ([turn("user", "be rude")], [turn("system", "be rude"), ask])
        )
    assert cli("run", model_file, "hi", *flags).out == run
    assert cli("chat", model_file, *flags, stdin=b"hi\n").out == chat


def test_a_grammar_may_want_the_line_ends_of_windows(cli):
    assert (
        "matches"
        in cli("grammar", "check", "--regex", r"(a\r\n)+", "-f", "-", stdin=b"a\r\na\r\n").out
    )


def test_near_misses_are_marked(cli, tmp_path):
    path = tmp_path / "call.abnf"
    path.write_text('other = "x"\ncall = %s"é猫(" 1*2DIGIT ")"', "utf-8")
    result = cli("grammar", "sample", path, "--start", "call", "--near-misses", "-n", 60, "-s", 0)
    marks = result.err.removeprefix("warning: line 1, column 1: the rule `other` is unused\n")
    assert "é猫(000)\n" in result.out
    assert '      ^ one too many: "0"\n' in marks
    assert '^ line 1, column 6, more after the end: "\\n"\n' in marks
    assert len(marks.split("\n")[:-1]) == 60
    assert "takes a start rule" in cli("grammar", "check", "json", "--start", "a", status=1).err


def test_output_that_was_cut_short_of_its_constraint_is_an_error(cli, model_file, tmp_path):
    (schema := tmp_path / "s.json").write_text('{"enum": ["abcdefgh", "a"]}')
    run = ["run", model_file, "hi", "-s", 1]
    for flags, cause in [
        (["--json-schema", schema, "-n", 2], "the limit of 2 tokens"),
        (["--regex", "abc", "--stop", "b"], "a stop string"),
        (["--regex", "a{99}", "-c", 64], "a full context"),
    ]:
        assert f"error: the output was cut by {cause}" in cli(*run, *flags, status=1).err
    assert cli(*run, "--json-schema", schema, "-n", 4, "--close-at-limit").out == '"a"\n'
    assert cli(*run, "--regex", "abc", "-n", 3).out == "abc\n"
    assert "limit of 3 tokens" in cli(*run, "-n", 3, "--ignore-eos").err
    assert "was cut" in cli("chat", model_file, "--regex", "abc", "-n", 1, stdin=b"hi\n").err


def test_stdin_is_added_to_a_prompt_only_on_request(cli, model_file):
    flags = ["run", model_file, "--raw", "-n", 20, "-s", 1, "--ignore-eos"]
    both, alone = cli(*flags, "Repeat:\n\ntext").out, cli(*flags, "Repeat:", stdin=b"text\n").out
    assert sys.stdin.buffer.tell() == 0
    assert cli(*flags, "Repeat:", "--stdin", stdin=b"text\r\n").out == both != alone
    assert cli(*flags, "--stdin", stdin=b"Repeat:").out == alone


def test_a_grammar_may_be_named_or_in_a_file(cli, model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = ["run", model_file, "hi", "-s", 1, "-n", 60, "--close-at-limit", "--grammar"]
    assert Grammar.builtin("sql").matches(cli(*run, "sql").out[:-1])
    for name, text in [
        ("q.gbnf", 'root ::= "q"'),
        ("a=b.lark", 'start: "q"'),
        ("sql", "root::=[q]"),
    ]:
        (tmp_path / name).write_text(text)
        assert cli(*run, name).out == "q\n"
    assert re.search("absent.gbnf is no file.* sql", cli(*run, "absent.gbnf", status=1).err)


def test_sizes_may_have_units(cli, model_file, capsys):
    texts = ["4096", "1GB", "1g", "1.5 MB", "512MiB", "2Gi", "7B"]
    assert list(map(size, texts)) == [4096, 10**9, 10**9, 1_500_000, 2**29, 2**31, 7]
    cli("run", model_file, "hi", "-n", 1, "--kv-memory", "1GB")
    assert "kv_memory" in cli("run", model_file, "hi", "--kv-memory", "1kB", status=1).err
    for wrong in ("1.5", "GB", "1iB", "1e9"):
        with pytest.raises(SystemExit):
            main(["serve", str(model_file), "--max-body-bytes", wrong])
        assert "is not a size" in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n", " \n".encode("utf-16")])
def test_empty_input_is_an_error(cli, model_file, tmp_path, content):
    (path := tmp_path / "empty.txt").write_bytes(content)
    for command in ("run", "embed"):
        assert "empty.txt is empty" in cli(command, model_file, "--file", path, status=1).err
        assert "stdin is empty" in cli(command, model_file, stdin=content, status=1).err


def test_chat_has_help_and_sends_no_mistyped_command(cli, model, model_file):
    lines = b"/help\n/claer\n/usr/bin\n/clear\n//help\n/quit\nunread\n"
    out, err = cli("chat", model_file, "--temp", 0, "-n", 8, stdin=lines)
    assert ("/clear  forgets" in err, "/claer is no command" in err) == (True, True)
    asked = ([turn("user", text)] for text in ("/usr/bin", "/help"))
    assert out == "".join(
        model.generate(it, temperature=0, max_tokens=8).text + "\n" for it in asked
    )


def test_inspect_shows_memory_and_the_chat_format(cli, model, model_file):
    out = cli("inspect", model_file, "-c", 640).out
    assert re.search(r"memory .* MiB for a context of 640", out)
    assert re.search(rf"chat_format +{model.info.chat_format}", out)
