"""Answer a file of requests in OpenAI's batch format, and go on where an earlier run stopped."""

import argparse
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from ... import Model, RushlightError
from ..._progress import Progress
from .. import shared
from .requests import Requests
from .results import Results


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_loading(parser)
    add = parser.add_argument_group("batch").add_argument
    add("-i", "--input-file", required=True, metavar="FILE", help="JSONL, or - for stdin")
    add("-o", "--output-file", required=True, metavar="FILE", help="JSONL; it is only added to")
    add("--retry-failed", action="store_true", help="run the rows that failed before again")
    add("--progress", action=argparse.BooleanOptionalAction, help="by default, on a terminal")
    add("-a", "--name", "--alias", help="of the model in answers")
    add("--chat-template-file", metavar="FILE", help="a Jinja template to use instead")
    add("-np", "--max-concurrency", "--parallel", type=int, metavar="N", help="16 by default")


def execute(args: argparse.Namespace) -> None:
    try:
        from ...server._service import name_of
        from .answering import answer_all
    except ModuleNotFoundError as error:
        raise RushlightError(
            f"`batch` needs {error.name}; install Rushlight's `server` extra"
        ) from None
    import asyncio

    name, output = args.name or name_of(args.model), Path(args.output_file)
    if args.output_file == "-" or (output.exists() and not output.is_file()):
        raise ValueError(f"the output must be a file that a later run can read, not {output}")
    with ExitStack() as stack:
        # Both files are checked before the model is loaded, so that a mistake is reported at once.
        requests = stack.enter_context(closing(_read_requests(args.input_file)))
        results = stack.enter_context(closing(Results(output, name)))
        unanswered = _unanswered(requests, results, args.retry_failed)
        total, done = len(requests.rows), len(requests.rows) - len(unanswered)
        if results.end_last_line():
            shared.note(f"the last line of {output} was cut short, and has been removed")
        if unanswered:
            if done:
                shared.note(f"going on: {done} of {total} rows are already in {output}")
            options = shared.load_options(args) | {"max_queue": None}
            model = stack.enter_context(Model.load(args.model, **options))
            progress = stack.enter_context(closing(Progress(args.progress, "row")))
            todo = (request for request in requests if request.key in unanswered)
            asyncio.run(answer_all(model, name, todo, results, progress, (done, total)))
        elif total:
            shared.note(f"nothing was run, as every row already has a result in {output}")
    if others := len(results.rows.keys() - requests.rows.keys()):
        shared.note(f"{output} also keeps {others} results whose rows are no longer in the input")
    failed = [key for key in requests.rows if results.rows[key].has_failed]
    if failed:
        raise RushlightError(
            f"{len(failed)} of {total} rows failed, the first on line "
            f"{requests.rows[failed[0]].line} of {requests.name}; their results in {output} have "
            "an `error`. Correct them and run this again, or add --retry-failed"
        )
    shared.note(f"all {total} rows are answered in {output}")


def _read_requests(path: str) -> Requests:
    is_stdin = path == "-"
    with open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin) as file:
        return Requests(file, "stdin" if is_stdin else path)


def _unanswered(requests: Requests, results: Results, retries: bool) -> set[str]:
    """Returns the keys of the rows to run. Raises if a row has changed since it was answered."""
    unanswered, changed = set(), []
    for key, row in requests.rows.items():
        result = results.rows.get(key)
        is_changed = result is not None and result.id != row.id
        if result is None or (result.has_failed and (retries or is_changed)):
            unanswered.add(key)
        elif is_changed:
            changed.append(key)
    if changed:
        first, more = changed[0], f", and so have {len(changed) - 1} more" * (len(changed) > 1)
        raise ValueError(
            f"the row {first!r:.80} on line {requests.rows[first].line} of {requests.name} has "
            f"changed since line {results.rows[first].line} of {results.path} answered it{more}; "
            "give it a new custom_id, delete its result, or choose another output file"
        )
    return unanswered
