"""CUDA on the simulated GPU: the tests in on_gpu.py, what goes wrong, and that mistakes show."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import simulated_gpu
from scripts import command

pytestmark = simulated_gpu.needs_linux

LOAD = """
    import logging, sys
    from rushlight import DeviceError, Model
    logging.disable()
    try:
        with Model.load(sys.argv[1], device=sys.argv[2], **eval(sys.argv[3])) as model:
            print((model.logits(range(70)) == Model.load(sys.argv[1]).logits(range(70))).all())
    except DeviceError as error:
        print(error)
"""


def run(arguments, **settings):
    environment = simulated_gpu.environment(**settings)
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)


def run_code(code, *arguments, **settings):
    done = run(command(code, *arguments), **settings)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def load(path, device="cuda", options=None, **settings):
    return run_code(LOAD, path, device, options or {}, **settings)


# Simulating is slow, and these families have no operation that the others lack.
FAMILIES = "every_family and not (smollm3 or granite or ministral3 or glm4)"
FAMILIES += " and not (oss-odd or lfm2-moe or lfm3-odd)"


@pytest.mark.parametrize("selection", [FAMILIES, "doctor", "not every_family and not doctor"])
def test_the_executor_gives_the_cpus_bits(selection, tmp_path):
    tests = Path(__file__).with_name("on_gpu.py")
    pytest_ = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--basetemp", tmp_path]
    done = run([*pytest_, tests, "--tb=short", "-k", selection])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


def test_the_tensor_core_instructions_of_turing_give_the_same_bits(model_file):
    assert load(model_file, SIMULATED_CAPABILITY=75) == "True"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"SIMULATED_CAPABILITY": 70}, "compute capability 7.0, and the kernels need 7.5"),
        ({"SIMULATED_CAPABILITY": 120}, "doesn't know this card.*pip install --upgrade"),
        ({"SIMULATED_DRIVER": 11_080}, "supports CUDA 11.8.*version 525 or later"),
        ({"RUSHLIGHT_NVRTC": "/absent/libnvrtc.so"}, r"/absent/libnvrtc.so.*rushlight\[cuda\]"),
        (
            {"SIMULATED_MEMORY": 10**8},
            r"has 100000000 bytes free, but the model needs \d{9}.*lower",
        ),
    ],
)
def test_a_machine_that_falls_short_is_told_what_to_do(model_file, settings, message):
    assert re.search(message, load(model_file, **settings))
    assert load(model_file, "auto", **settings) == "True"


def test_an_absent_card_and_options_for_the_cpu_are_named(model_file):
    assert "no GPU 1, as the driver shows 1" in load(model_file, "cuda:1")
    assert "can't do mmap=True" in load(model_file, options={"mmap": True})


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="there is a driver")
def test_without_a_driver_it_says_which_to_install(model_file):
    assert "no NVIDIA driver was found; install" in load(model_file, LD_LIBRARY_PATH="")


def test_importing_and_the_cpu_never_touch_cuda(model_file):
    code = """
        import sys, rushlight
        from pathlib import Path
        for device in ("cpu", "candle-cpu", "cuda"):
            with rushlight.Model.load(sys.argv[1], device=device) as model:
                maps = Path("/proc/self/maps").read_text()
                print("libcuda" in maps or "libnvrtc" in maps)
    """
    assert run_code(code, model_file).split() == ["False", "False", "True"]


def test_a_failed_launch_is_an_error_for_each_request_and_leaves_the_cpu(model_file):
    code = """
        import sys, simulated_gpu
        from rushlight import DeviceError, Model
        with Model.load(sys.argv[1], device="cuda") as model:
            model.generate([1], max_tokens=3)
            simulated_gpu.counters().fails = 1
            for _ in range(2):
                try:
                    model.generate([2], max_tokens=3)
                except DeviceError as error:
                    print(error)
        print(len(Model.load(sys.argv[1]).generate([2], max_tokens=3, ignore_eos=True).tokens))
    """
    first, second, tokens = run_code(code, model_file).splitlines()
    for message in (first, second):
        assert re.search("ILLEGAL_ADDRESS.*restart the process.*doctor", message)
    assert tokens == "3"


def test_a_forked_child_is_refused_the_gpu_and_has_the_cpu(model_file):
    code = """
        import os, sys
        from rushlight import DeviceError, Model
        Model.load(sys.argv[1], device="cuda").logits([1])
        if os.fork() == 0:
            try:
                Model.load(sys.argv[1], device="cuda")
            except DeviceError as error:
                print(error, Model.load(sys.argv[1], device="auto").info.device, flush=True)
            os._exit(0)
        os.wait()
    """
    assert re.search("after the fork.* cpu$", run_code(code, model_file))


def test_kernels_are_kept_on_disk_and_a_damaged_one_is_compiled_again(model_file, cache):
    def files():
        return {path: path.stat().st_ino for path in (cache / "kernels").iterdir()}

    assert load(model_file, RUSHLIGHT_CACHE=cache) == "True"
    before = files()
    damaged = min(before)
    damaged.write_bytes(damaged.read_bytes()[:-99])
    logged = LOAD.replace("logging.disable()", "logging.basicConfig(stream=sys.stdout)")
    warning, same = run_code(logged, model_file, "cuda", {}, RUSHLIGHT_CACHE=cache).splitlines()
    assert (f"{damaged} were damaged" in warning, same) == (True, "True")
    assert [path for path, inode in files().items() if inode != before[path]] == [damaged]

    rushlight = [sys.executable, "-m", "rushlight", "cache"]
    assert run(rushlight, RUSHLIGHT_CACHE=cache).stdout.count("sm_90") == len(before)
    run([*rushlight, "clear"], RUSHLIGHT_CACHE=cache)
    assert files() == {}


# Each is a file, some of its text, and what replaces that.
MISTAKES = {
    "no barrier before the softmax": (
        "attention.cu|__syncthreads();\n        softmax(|softmax(",
        "attention of 16",
    ),
    "no barrier after a stage": (
        "matmul.cuh|wait_for_copies();\n        __syncthreads();|wait_for_copies();",
        "gate",
    ),
    "no wait for a copy": ("matmul.cuh|wait_for_copies();|", "gate"),
    "no barrier between steps": ("rows.cu|if (index > 0) __syncthreads();|", "norm"),
    "the wrong word of a fragment": (
        "formats.cuh|4 * quarter)|4 * (quarter ^ 1))",
        "product of Q8_0",
    ),
    "a write past a buffer": (
        "rows.cu|row < p.rows; ++row) {|row < p.rows; ++row) { p.slot[-1] = 0;",
        "top logits.*wrote outside",
    ),
    "a wild address": (
        "attention.cu|* p.page_bytes|* p.page_bytes * 99999",
        "attention.*ILLEGAL_ADDRESS",
    ),
}


@pytest.mark.parametrize(("sabotage", "check"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_in_a_kernel_fails_the_check_at_load(model_file, cache, sabotage, check):
    message = load(model_file, SIMULATED_SABOTAGE=sabotage, RUSHLIGHT_CACHE=cache)
    assert re.search(f"failed the check of {check}", message)


def test_the_doctor_goes_on_after_a_failed_launch_and_names_each_failure(cache):
    code = """
        import sys
        from rushlight._cli import main
        from rushlight._cli.doctor import cuda
        names = ["attention of 24", "norm", "attention of 24, windowed", "rope, halves"]
        cuda.kernel_checks, cuda.tiny_models = lambda: names, dict
        sys.exit(main(["doctor", "--device", "cuda"]))
    """
    sabotage, _ = MISTAKES["a wild address"]
    done = run(command(code), SIMULATED_SABOTAGE=sabotage, RUSHLIGHT_CACHE=cache)
    verdicts = re.findall(r"^  \S.{47}(ok|FAILED)", done.stdout, re.MULTILINE)
    assert (done.returncode, verdicts) == (1, ["ok", "FAILED", "ok", "FAILED", "ok"])
    assert "cuda (attention of 24; attention of 24, windowed)" in done.stderr
