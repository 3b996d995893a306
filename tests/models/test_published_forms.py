"""The checks that every family with a file of cases has in common."""

from pathlib import Path

import pytest

import gpt2_cases
import lfm_cases
import relatives_cases
from changes import as_folder
from checks import divergence
from families import family
from recorded import BOUND, bound
from rushlight import convert


def cases(table: str) -> list[object]:
    return [
        pytest.param(name, action, id=f"{name}: {what}")
        for module in (gpt2_cases, lfm_cases, relatives_cases)
        for what, (name, action) in getattr(module, table).items()
    ]


@pytest.mark.parametrize(("name", "change"), cases("ABLATIONS"))
def test_leaving_a_feature_out_misses_the_bound_tenfold(name, change, tmp_path: Path) -> None:
    assert divergence(name, as_folder(change)(family(name), tmp_path)) > 10 * BOUND


@pytest.mark.parametrize(("name", "write"), cases("FORMS"))
def test_every_published_form_matches_transformers_and_converts(
    name, write, tmp_path: Path
) -> None:
    convert(path := write(family(name), tmp_path / "model"), tmp_path / "out.gguf", quantize="f32")
    assert divergence(name, path) < bound(name)
    assert divergence(name, tmp_path / "out.gguf") < bound(name)
