"""Naming a device, `auto`, and the doctor's verdicts."""

import logging

import pytest

from rushlight import DeviceError, Model, _core
from rushlight._cli import doctor, main
from rushlight._load import devices


@pytest.mark.parametrize(
    "name", ["abacus", "cuda:", "cuda:-1", "cuda:x", "cpu:0", "candle-cpu:1", ""]
)
def test_a_wrong_name_lists_the_right_ones(model_file, name):
    with pytest.raises(ValueError, match="cuda:N, metal, candle-cpu"):
        Model.load(model_file, device=name)


@pytest.mark.parametrize("name", ["cuda:99", "metal:99"])
def test_an_absent_device_is_named_before_the_model_is_looked_for(name):
    with pytest.raises(DeviceError, match=r'(has no|open).*or use device="cpu"'):
        Model.load("./absent.gguf", device=name)


@pytest.mark.parametrize(
    ("built_in", "problem", "needs_cpu", "chosen", "said"),
    [
        ([], None, False, "cpu", "no GPU"),
        (["absent"], None, False, "cpu", "no driver"),
        (["absent", "present"], None, False, "present", "auto is present"),
        (["present"], "it is off", False, "cpu", "failed the check of norm"),
        (["present"], None, True, "cpu", "mmap"),
    ],
)
def test_auto_takes_a_gpu_that_passes(
    monkeypatch, caplog, built_in, problem, needs_cpu, chosen, said
):
    class Device:
        def __init__(self, name):
            if name == "absent":
                raise DeviceError("no driver")

        def check(self):
            return [{"name": "rope", "problem": None}, {"name": "norm", "problem": problem}]

    Device.built_in = lambda: built_in
    monkeypatch.setattr(_core, "Device", Device)
    with caplog.at_level(logging.INFO, "rushlight"):
        assert devices.choose("auto", needs_cpu)[0] == chosen
    assert said in caplog.text


def test_the_doctor_covers_every_kernel_and_fails_with_a_check(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "MAX_KL", -1)
    assert main(["doctor"]) == 1
    out, err = capsys.readouterr()
    assert out.count(" against ") == len(_core.available_kernels()) - 1
    assert out.count("FAILED") == out.count("KL of a tiny model")
    assert "candle-cpu" in err
    assert main(["doctor", "--device", "cuda:99"]) == 1
