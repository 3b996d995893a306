"""Checks the cases that the families' tests run. Run it with `benches/run`.

Under transformers each ablation must miss the bound tenfold. Each form must keep the logits, under
transformers if it is a folder and under llama.cpp if it is a file. It records nothing. With
arguments such as `relatives` or `lfm`, it checks only the cases of those families.
"""

import sys
import tempfile
from pathlib import Path

import peers
import torch
from transformers import AutoModelForImageTextToText

import gemma4_cases
import gpt2_cases
import gpt_oss_cases
import lfm_cases
import qwen35_cases
import relatives_cases
from changes import as_folder, enlarge_residual
from families import POSITIONS, checksum, family, kl
from recorded import BOUND, LOGITS, bound


def report(label, name, logits):
    found = kl(LOGITS[name], logits[POSITIONS])
    print(f"| {name} | {label} | {found:.1e} |", flush=True)
    return found


def load(source, folder):
    if "text_config" not in source.config:
        return peers.load(folder)
    model, info = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not info["unexpected_keys"], info
    # The folder has only some of the encoders' tensors, but it has some from each module.
    names = (name if name.startswith("model.") else f"model.{name}" for name in source.weights)
    modules = {".".join(name.split(".")[:2]) for name in names}
    for name in info["missing_keys"]:
        assert ".".join(name.split(".")[:2]) in modules - {"model.language_model"}, name
    return model


def check_family(cases, scratch):
    for index, (label, (name, change)) in enumerate(cases.ABLATIONS.items()):
        model = peers.load(as_folder(change)(family(name), scratch / f"ablation-{index}"))
        assert report(f"without {label}", name, peers.transformers_logits(model)) > 10 * BOUND
    for index, (label, (name, form)) in enumerate(cases.FORMS.items()):
        path = form(source := family(name), scratch / f"form-{index}")
        if path.is_dir():
            logits = peers.transformers_logits(load(source, path))
        else:
            logits = peers.llama_cpp_logits(path)
        assert report(label, name, logits) < bound(name)


def check_prediction_block(name, scratch):
    """The tests write it as the converter does, from the published form."""
    folder = as_folder(qwen35_cases.publish)(source := family(name), scratch / name)
    metadata = peers.convert(source, folder, theirs := scratch / "theirs.gguf")
    form = qwen35_cases.gguf_with_prediction_block(lists_layers=True)
    ours = form(family(name), scratch / "ours.gguf")
    assert checksum(ours) == checksum(theirs)
    assert peers.metadata(ours, f"{source.architecture}.") == metadata


def check_large_residual(name, scratch):
    model, peaks = peers.load(as_folder(enlarge_residual)(family(name), scratch / name)), []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, output: peaks.append(float(output.abs().max())))
    logits = peers.transformers_logits(model)
    assert report(f"a residual stream of {max(peaks):,.0f}", name, logits) < bound(name)
    assert min(peaks) > 65_504


def main():
    print("| variant | case | KL from the recorded logits |\n| --- | --- | --- |")
    for cases in (
        relatives_cases,
        qwen35_cases,
        gemma4_cases,
        gpt_oss_cases,
        lfm_cases,
        gpt2_cases,
    ):
        if sys.argv[1:] and cases.__name__.removesuffix("_cases") not in sys.argv[1:]:
            continue
        with tempfile.TemporaryDirectory() as folder:
            check_family(cases, Path(folder))
    if sys.argv[1:]:
        return
    with tempfile.TemporaryDirectory() as folder:
        for name in ("qwen35", "qwen35-moe"):
            check_prediction_block(name, Path(folder))
        for name in ("gemma3", "gemma4-e", "gemma4-dense"):
            check_large_residual(name, Path(folder))


if __name__ == "__main__":
    main()
