"""examples/search_service.py, with its trained encoders and a tiny chat model."""

import runpy
import sys

import pytest
from fastapi.testclient import TestClient

from manual import ROOT
from search_texts import SENTENCES


@pytest.mark.hub
def test_it_answers_in_its_schema_from_the_best_documents(model_file, monkeypatch):
    monkeypatch.setenv("WRITER", str(model_file))
    example = runpy.run_path(str(ROOT / "examples/search_service.py"))
    question = {"text": "How long until I get my money back?"}
    with TestClient(example["app"]) as client:
        assert client.post("/ask", json=question).status_code == 409
        added = client.post("/documents", json={"texts": SENTENCES})
        assert added.json() == {"documents": len(SENTENCES)}
        refusal = client.post("/documents", json={"texts": ["short", "long " * 300]})
        assert (refusal.status_code, refusal.json()["detail"][:10]) == (413, "text 1 has")
        result = example["Result"](**client.post("/ask", json=question).json())
    assert len(result.sources) == 3
    assert result.sources[0].startswith("Refunds")
    assert not {"torch", "transformers", "onnxruntime"} & set(sys.modules)
