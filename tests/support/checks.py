"""Checks that the tests of Qwen3.5 and of Gemma 4 share."""

import gguf
import numpy as np
import pytest

import adapters
import tiny
from changes import in_wrapper
from families import EXPECTED, POSITIONS, family, kl
from recorded import LOGITS
from rushlight import Model, _core, convert

PEFT = dict(np.load(EXPECTED / "tools.npz"))


def logits(path, **options):
    with Model.load(path, context_length=512, **options) as model:
        return model.logits(tiny.TOKENS)


def divergence(name, path, **options):
    """The mean KL from what transformers makes of a variant."""
    return kl(LOGITS[name], logits(path, **options)[POSITIONS])


def assert_q8_0_is_near(name, scratch, bound):
    """Whoever quantized the weights and wherever they run. On the CPU the bits never change."""
    folder = family(name).write_folder(scratch / "model")
    convert(folder, ours := scratch / "ours.gguf", quantize="q8_0")
    theirs = family(name).write_gguf(scratch / "theirs.gguf", "Q8_0")
    assert divergence(name, folder) < divergence(name, folder, quantize="q8_0") < bound
    assert divergence(name, ours) < bound
    assert divergence(name, theirs, device="candle-cpu") < bound
    first = logits(theirs, threads=1)
    assert kl(LOGITS[name], first[POSITIONS]) < bound
    for index, kernels in enumerate(_core.available_kernels()):
        options = {"kernels": kernels, "threads": 3, "batch_tokens": 37, "mmap": index == 0}
        assert np.array_equal(logits(theirs, **options), first)


def formats_in_q4_k_m(name, scratch):
    """The format of each tensor that `convert` writes. The file must have `quantize=`'s weights."""
    source = family(name).write_gguf(scratch / "source.gguf")
    convert(source, path := scratch / "out.gguf", quantize="q4_k_m")
    assert np.array_equal(logits(path), logits(source, quantize="q4_k_m"))
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def adapted_divergence(name, base, lora):
    """The mean KL from what PEFT makes of an adapter."""
    return kl(PEFT[f"lora-{name}"], logits(base, lora=lora)[tiny.POSITIONS])


def assert_every_adapter_file_agrees(name, publish, scratch):
    """llama.cpp's form of an adapter, and PEFT's for the multimodal model, on either container."""
    adapter = adapters.VARIANTS[name]()
    loras, file = [adapter.write_gguf(scratch / "lora.gguf")], scratch / "model.gguf"
    adapter.pairs = {in_wrapper(module): pair for module, pair in adapter.pairs.items()}
    loras.append(adapter.write_folder(scratch / "lora"))
    adapter.base.write_gguf(file)
    publish(adapter.base)
    for base in (file, adapter.base.write_folder(scratch / "model")):
        for lora in loras:
            assert adapted_divergence(name, base, lora) < 2e-5, (base.name, lora.name)


def assert_media_are_refused(path):
    with Model.load(path) as model:
        for kind in ("image", "image_url", "video", "input_audio"):
            content = [{"type": "text", "text": "What is this?"}, {"type": kind}]
            with pytest.raises(ValueError, match=f"'{kind}'"):
                model.generate([{"role": "user", "content": content}])
        assert len(model.generate("a", max_tokens=1, ignore_eos=True).tokens) == 1
