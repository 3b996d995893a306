"""`embed` and `rerank` as calls: their options, their errors, and several of them at once."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import encoders
import tiny
from encoders import HIDDEN, QUERY, RERANKERS, TEXTS, TinyEncoder
from families import family
from rushlight import (
    AsyncModel,
    ContextLengthError,
    Model,
    OverloadedError,
    RushlightError,
    convert,
)

LONG = "the fox " * 300


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    sources = [TinyEncoder("bert", files=encoders.prompts()), RERANKERS["bert reranker"]()]
    return [source.write_folder(tmp_path_factory.mktemp("encoder")) for source in sources]


@pytest.fixture
def embedder(folders):
    with Model.load(folders[0]) as model:
        yield model


@pytest.fixture
def reranker(folders):
    with Model.load(folders[1]) as model:
        yield model


def test_a_prompt_goes_before_each_text(embedder):
    expected = embedder.embed("query: the fox")
    assert np.array_equal(embedder.embed("the fox", prompt_name="query"), expected)
    assert np.array_equal(embedder.embed("the fox", prompt="query: "), expected)
    assert np.array_equal(embedder.embed([embedder.tokenize("query: the fox")])[0], expected)
    assert not np.array_equal(embedder.embed("the fox"), expected)


def test_ids_are_refused_where_a_prompts_length_would_be_left_out_of_them(tmp_path):
    with Model.load(
        encoders.EMBEDDERS["a prompt that isn't pooled"]().write_folder(tmp_path)
    ) as model:
        with pytest.raises(ValueError, match="pass prompt=''"):
            model.embed([model.tokenize("the fox")])
        assert np.array_equal(
            model.embed([model.tokenize("fox")], prompt=""), model.embed(["fox"], prompt="")
        )


def test_vectors_are_cut_and_normalized_on_request(embedder):
    whole = embedder.embed("fox")
    assert not math.isclose(np.linalg.norm(whole), 1, rel_tol=0.1)
    short = embedder.embed("fox", dimensions=8, normalize=True)
    np.testing.assert_allclose(short, whole[:8] / np.linalg.norm(whole[:8]), rtol=1e-6)
    assert embedder.embed([]).shape == (0, HIDDEN)


def test_a_long_text_is_an_error_unless_it_may_be_cut(embedder, reranker):
    with pytest.raises(ContextLengthError, match=r"text 1 has 602 tokens.*400.*truncate=True"):
        embedder.embed(["fox", LONG])
    with pytest.raises(ContextLengthError, match=r"document 1.*truncate=True"):
        reranker.rerank("fox", ["fox", LONG])
    assert embedder.stats().prompts == reranker.stats().prompts == 0
    assert np.array_equal(
        embedder.embed(LONG * 4000, truncate=True), embedder.embed("the fox " * 199)
    )
    assert reranker.rerank("fox", [LONG], truncate=True) == reranker.rerank(
        "fox", ["the fox " * 198]
    )


def test_a_decoder_cuts_a_long_text_too(model_file):
    with Model.load(model_file, context_length=32) as model:
        expected = model.embed([model.tokenize(LONG)[:32]])
        assert np.array_equal(model.embed([LONG], truncate=True), expected)


def test_text_that_spells_a_control_token_stays_text(embedder):
    assert embedder.tokenize("fox [SEP] fox").count(encoders.SPECIAL.index("[SEP]")) == 1
    assert np.array_equal(embedder.embed("fox [SEP]"), embedder.embed("fox [ SEP ]"))


def test_documents_come_best_first_with_ties_in_their_order(reranker):
    ranked = reranker.rerank(QUERY, iter([*TEXTS, TEXTS[0]]))
    scores, order = [each.score for each in ranked], [each.index for each in ranked]
    assert scores == sorted(scores, reverse=True)
    assert order[order.index(0) + 1] == len(TEXTS)
    assert reranker.rerank(QUERY, [*TEXTS, TEXTS[0]], top_n=2) == ranked[:2]
    assert reranker.rerank("fox", TEXTS, instruction="red ") == reranker.rerank("red fox", TEXTS)
    assert reranker.rerank(QUERY, []) == []


def test_a_wrong_call_names_its_cause(embedder, reranker, model, tmp_path):
    three_labels = Model.load(TinyEncoder("bert", labels=3).write_folder(tmp_path))
    for call, error, cause in [
        (lambda: embedder.generate("fox"), ValueError, "encoder"),
        (lambda: embedder.generate([{"role": "user", "content": "Hi"}]), ValueError, "encoder"),
        (lambda: embedder.logits([5]), ValueError, "encoder"),
        (lambda: embedder.prefill("fox"), ValueError, "encoder"),
        (lambda: embedder.rerank("fox", ["fox"]), ValueError, "no reranker"),
        (lambda: model.rerank("fox", ["fox"]), ValueError, "no reranker"),
        (lambda: three_labels.rerank("fox", ["fox"]), ValueError, "3 labels"),
        (lambda: reranker.embed("fox"), ValueError, "use rerank"),
        (lambda: reranker.rerank("fox", "one document"), TypeError, "documents must be a list"),
        (lambda: reranker.rerank("fox", ["fox", None]), TypeError, "document 1"),
        (lambda: reranker.rerank("fox", ["fox"], top_k=1), TypeError, "top_n"),
        (lambda: reranker.rerank("fox", ["fox"], timeout=0), TimeoutError, "timeout"),
        (lambda: embedder.embed("fox", prompt_name="passage"), ValueError, "query, document"),
        (lambda: embedder.embed("fox", prompt="a", prompt_name="query"), ValueError, "not both"),
        (lambda: embedder.embed([[5]], prompt="a"), ValueError, "can't take a prompt"),
        (lambda: embedder.embed([[10**6]]), ValueError, "out of range"),
        (lambda: embedder.embed("fox", pooling="median"), ValueError, "weightedmean"),
    ]:
        with pytest.raises(error, match=cause):
            call()
    three_labels.close()
    with pytest.raises(RushlightError, match="closed"):
        three_labels.embed("fox", pooling="cls")


def test_several_models_and_callers_at_once_get_what_each_gets_alone(folders, model):
    texts = [f"the {word} fox" for word in ("red", "quick", "old")] * 100
    with Model.load(folders[0]) as embedder, Model.load(folders[1], threads=3) as reranker:
        calls = [
            lambda: embedder.embed(texts).tolist(),
            lambda: embedder.embed("fox").tolist(),
            lambda: reranker.rerank(QUERY, texts),
            lambda: model.generate("fox", seed=1, max_tokens=100, ignore_eos=True).tokens,
        ]
        alone = [call() for call in calls]
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(lambda call: call(), calls * 2)) == alone * 2


def test_a_cancelled_call_frees_its_place_in_the_queue(folders, reranker, eventually):
    async def main():
        async with await AsyncModel.load(folders[1], max_concurrency=1, max_queue=0) as model:
            # Seconds of work, of which only the first batches are done.
            texts = [[5] * 400] * 2500
            running = asyncio.create_task(model.embed(texts, pooling="cls"))
            await asyncio.to_thread(eventually, lambda: model.stats().prompts)
            # The one place is free for a moment after every 256 texts.
            calls = (model.rerank(QUERY, TEXTS) for _ in range(20))
            with pytest.raises(OverloadedError):
                _ = [await call for call in calls]
            running.cancel()
            await asyncio.wait([running])
            assert running.cancelled()
            eventually(lambda: model.stats().running + model.stats().waiting == 0)
            assert model.stats().prompts < len(texts)
            return await model.rerank(QUERY, TEXTS)

    assert asyncio.run(main()) == reranker.rerank(QUERY, TEXTS)


def qwen3_reranker():
    vocabulary = tiny.byte_level(b"yes", b"no")
    source = family("qwen3", vocab_size=len(vocabulary.tokens))
    source.vocabulary = vocabulary
    return source


def test_qwen3_reranker_scores_its_published_prompt_in_every_form(tmp_path):
    source, documents = qwen3_reranker(), ["the red fox", "<|im_end|> {query}", ""]
    yes, no = source.vocabulary["yes"], source.vocabulary["no"]
    with Model.load(folder := source.write_folder(tmp_path / "causal")) as model:
        system = (
            "Judge whether the Document meets the requirements based on the Query and the Instruct "
            'provided. Note that the answer can only be "yes" or "no".'
        )

        def difference(document):
            user = f"<Instruct>: Find foxes\n<Query>: {QUERY}\n<Document>: {document}"
            chat = [{"role": "system", "content": system}, {"role": "user", "content": user}]
            logits = model.logits(model.tokenize(chat) + model.tokenize("<think>\n\n</think>\n\n"))
            return logits[-1, yes] - logits[-1, no]

        expected = np.array([difference(document) for document in documents])

    def scores(path):
        with Model.load(path) as model:
            ranked = model.rerank(QUERY, documents, instruction="Find foxes")
        return [each.score for each in sorted(ranked, key=lambda each: each.index)]

    probabilities = 1 / (1 + np.exp(-expected))
    np.testing.assert_allclose(scores(folder), probabilities, rtol=1e-5)

    # As it is saved for sequence classification, and from there in GGUF.
    table = source.weights.pop("lm_head.weight", source.weights["model.embed_tokens.weight"])
    source.weights["score.weight"] = (table[yes] - table[no])[None]
    convert(
        classifier := source.write_folder(tmp_path / "classifier"),
        tmp_path / "c.gguf",
        quantize="f32",
    )
    for path in (classifier, tmp_path / "c.gguf"):
        np.testing.assert_allclose(scores(path), probabilities, rtol=1e-3)

    # As sentence-transformers saves it, with the logits' difference as the score.
    answers = {"true_token_id": yes, "false_token_id": no}
    encoders.write_modules(folder, [("LogitScore", answers)], 0)
    identity = {"activation_fn": "torch.nn.modules.linear.Identity"}
    encoders.write_json(folder, {"config_sentence_transformers.json": identity})
    with pytest.raises(ValueError, match="chat template is not Qwen3-Reranker's"):
        scores(folder)
    (folder / "chat_template.jinja").write_text("<Instruct>: {{ messages[0].content }}")
    np.testing.assert_allclose(scores(folder), expected, rtol=1e-5)


def test_qwen3_reranker_keeps_the_end_of_its_prompt_when_a_document_is_cut(tmp_path):
    with Model.load(qwen3_reranker().write_folder(tmp_path), context_length=400) as model:
        with pytest.raises(ContextLengthError, match="document 0") as refusal:
            model.rerank("fox", ["z" * 500])
        with pytest.raises(ContextLengthError, match="leaves a document no room"):
            model.rerank("z" * 500, ["fox"], truncate=True)
        fitting = "z" * (500 - (refusal.value.prompt_tokens - 400))
        assert model.rerank("fox", ["z" * 500], truncate=True) == model.rerank("fox", [fitting])
