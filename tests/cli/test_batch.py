"""`rushlight batch`, against the Python API and the `openai` package's types."""

import json
import signal
import sys
from contextlib import closing

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from platforms import on_posix
from rushlight._cli import main
from rushlight._cli.batch.results import Results

SEEDED = {"seed": 3, "max_tokens": 5}


def row(name, url="/v1/completions", **body):
    body = body or {"prompt": f"row {name} é\u2028", **SEEDED}
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **body}}


def as_lines(rows):
    return "".join(json.dumps(it, ensure_ascii=False) + "\n" for it in rows)


class Job:
    def __init__(self, folder, model, capsys):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self._model, self._capsys = model, capsys

    def run(self, rows, *flags, status=0):
        """Returns what the command says."""
        data = as_lines(rows).encode() if isinstance(rows, list) else rows
        self.input.write_bytes(data)
        arguments = ["batch", self._model, "-i", self.input, "-o", self.output, *flags]
        assert main(list(map(str, arguments))) == status
        out, err = self._capsys.readouterr()
        assert out == ""
        return err

    def results(self):
        return list(map(json.loads, self.output.read_text().splitlines()))

    def texts(self):
        found = [(it["custom_id"], it["response"]["body"]) for it in self.results()]
        return sorted((name, body["choices"][0]["text"]) for name, body in found)


@pytest.fixture
def job(tmp_path, model_file, capsys):
    return Job(tmp_path, model_file, capsys)


def expected(model, rows):
    texts = [model.generate(it["body"]["prompt"], **SEEDED).text for it in rows]
    return sorted(zip([it["custom_id"] for it in rows], texts, strict=True))


def test_each_route_answers_as_the_api_does(job, model):
    chat = [{"role": "user", "content": "Hi"}]
    rows = [
        row("chat", "/v1/chat/completions", messages=chat, n=20, **SEEDED),
        row("text", prompt="Hi", **SEEDED),
        row("response", "/v1/responses", input="Hi", seed=3, max_output_tokens=5),
        row("vectors", "/v1/embeddings", input=["a", "b"]),
    ]
    assert "all 4 rows are answered" in job.run(rows)
    results = {it["custom_id"]: it for it in job.results()}
    assert {(it["error"], it["response"]["status_code"]) for it in results.values()} == {
        (None, 200)
    }
    body = {name: it["response"]["body"] for name, it in results.items()}
    answer = model.generate(chat, **SEEDED).text
    assert ChatCompletion(**body["chat"]).choices[0].message.content == answer
    assert Completion(**body["text"]).choices[0].text == model.generate("Hi", **SEEDED).text
    assert Response(**body["response"]).output_text == answer
    vectors = CreateEmbeddingResponse(**body["vectors"]).data
    assert [it.embedding for it in vectors] == model.embed(["a", "b"]).tolist()


def test_more_rows_than_any_queue_holds_are_all_answered(job, model):
    rows = [row(number) for number in range(600)]
    assert "/600" in job.run(rows, "--progress")
    assert job.texts() == expected(model, rows)


def test_a_wrong_row_fails_alone_and_runs_again_once_corrected_or_on_request(job):
    wrong = [
        row("url", "/v1/images"),
        row("method") | {"method": "GET"},
        row("body") | {"body": "Hi"},
        row("stream", prompt="Hi", stream=True),
        row("long", prompt=[1] * 9999),
        row("nan", prompt="Hi", temperature=float("nan")),
    ]
    assert "6 of 7 rows failed, the first on line 2" in job.run([row("good"), *wrong], status=1)
    assert {it["custom_id"]: (it["error"] or {}).get("code") for it in job.results()} == {
        "good": None,
        "url": "invalid_url",
        "method": "invalid_method",
        "body": "invalid_request_error",
        "stream": "unsupported_parameter",
        "long": "context_length_exceeded",
        "nan": "invalid_request_error",
    }
    before = job.output.read_bytes()
    assert "5 of 7" in job.run([row("good"), row("url"), *wrong[1:]], status=1)
    assert job.output.read_bytes().startswith(before)
    assert [(it["custom_id"], it["error"]) for it in job.results()[7:]] == [("url", None)]
    job.run([row("good"), row("url"), *wrong[1:]], "--retry-failed", status=1)
    assert len(job.results()) == 8 + 5


@pytest.mark.parametrize(
    ("kept", "after"), [(0, b""), (3, b""), (90, b""), (90, b"\0" * 9), (-1, b"")]
)
def test_a_run_goes_on_from_wherever_the_output_was_cut(job, model, kept, after):
    rows = [row(name) for name in "abcd"]
    job.run(rows)
    lines = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(b"".join([*lines[:2], lines[2][:kept], after]))
    assert ("cut short" in job.run(rows)) == (kept > 0)
    assert job.output.read_bytes().startswith(b"".join(lines[: 3 if kept == -1 else 2]))
    assert job.texts() == expected(model, rows)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_keeps_what_has_ended(job, model, monkeypatch):
    rows, add = [row(number) for number in range(60)], Results.add

    def interrupted(results, *result):
        if len(results.rows) == 10:
            signal.raise_signal(signal.SIGINT)
        add(results, *result)

    with monkeypatch.context() as patched:
        patched.setattr(Results, "add", interrupted)
        job.run(rows, "-np", 2, status=130)
    assert 10 < len(job.results()) < 60
    job.run(rows)
    assert job.texts() == expected(model, rows)


def test_rows_may_be_added_removed_and_reordered_but_an_answered_one_not_changed(job, model):
    job.run([row("a"), row("b"), row("c")])
    assert "keeps 1 results" in job.run([row("d"), row("c"), row("a")])
    assert job.texts() == expected(model, list(map(row, "abcd")))
    before = job.output.read_bytes()
    assert "'a' on line 2" in job.run([row("e"), row("a", prompt="other")], status=1)
    assert "not of 'other'" in job.run([row("e")], "--name", "other", status=1)
    assert "all 1 rows" in job.run([row("a")])
    assert job.output.read_bytes() == before


@pytest.mark.parametrize("content", [b"notes\n", b"notes", b"{}", as_lines([row("a")]).encode()])
def test_another_file_is_not_taken_for_the_output(job, content):
    job.output.write_bytes(content)
    assert "line 1 of" in job.run([row("a")], status=1)
    assert job.output.read_bytes() == content


@on_posix
def test_two_runs_do_not_share_an_output(job):
    with closing(Results(job.output, "tiny")):
        assert "another run is writing" in job.run([row("a")], status=1)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (as_lines([row("a")]).encode(), "line 2 repeats the custom_id 'a' of line 1"),
        (b'{"custom_id": "b", "bo', "line 2 is not JSON"),
        (b"[]", "line 2 is not an object"),
        (b'{"body": {}}', "line 2 has no custom_id"),
        (b'{"custom_id": [1]}', "neither a string nor an integer"),
        (b"[" * 100_000, "line 2 is nested too deeply"),
        (b'{"custom_id": "\xe9"}', "not valid UTF-8 at line 2"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_an_input_whose_rows_cannot_be_told_apart_runs_nothing(job, second, message):
    assert message in job.run(as_lines([row("a")]).encode() + second, status=1)
    assert not job.output.exists()


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r")])
def test_an_input_is_the_same_however_it_was_saved(job, model, encoding, end):
    rows = [row("a"), row("b")]
    job.run(as_lines(rows).rstrip("\n").replace("\n", end).encode(encoding))
    job.run(rows)
    assert job.texts() == expected(model, rows)


def test_the_input_may_be_stdin(job, model, monkeypatch, tmp_path):
    (piped := tmp_path / "piped").write_text(as_lines([row("a")]), "utf-8")
    with piped.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        job.run(b"", "-i", "-")
    assert job.texts() == expected(model, [row("a")])
