"""Ray Serve and Ray Data on a local instance, which has a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

from platforms import on_posix


@on_posix
def test_replicas_and_extraction_on_a_local_instance(model_file, tmp_path):
    # Without this file Ray asks cloud metadata services where it is, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    # The second keeps every listener on 127.0.0.1.
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # On a busy machine its proxy takes longer to start than it would be given.
    patient = {f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S": "120" for check in ("READY", "HEALTH")}
    patient["RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S"] = "20"
    patient["RAY_SERVE_MAX_QUEUE_LENGTH_RESPONSE_DEADLINE_S"] = "20"
    folders = filter(None, [str(Path(__file__).parents[1] / "support"), os.getenv("PYTHONPATH")])
    paths = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(folders)}
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("on_ray.py"), model_file],
        env=os.environ | quiet | patient | paths,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-6000:]
