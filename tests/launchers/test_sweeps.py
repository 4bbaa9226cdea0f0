"""Real sweeps of two jobs that train side by side over one cache."""

import json
import os
import shutil
import subprocess
import sys
from tempfile import TemporaryDirectory

import pytest
import torch
from hydra import compose, initialize_config_dir

from specloop.cli.config import CONFIG_DIR
from tests.cli.conftest import QUICK, Folder, run  # noqa: F401
from tests.cli.test_identity import DRAFTER, most_proposed, write_versions

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2 or torch.cuda.is_available(),
    reason="needs Linux, two CPUs and no GPU",
)

# It waits until the other job has begun too, so the two cannot take turns in one process or on one place.
WITNESS = """
import json, os, pathlib, time, torch, specloop
from hydra.core.hydra_config import HydraConfig

def Witness(**options):
    folder = pathlib.Path(HydraConfig.get().runtime.output_dir)
    place = [os.getpid(), sorted(os.sched_getaffinity(0)), torch.get_num_threads()]
    (folder / "place.json").write_text(json.dumps(place))
    deadline = time.monotonic() + 120
    while len(list(folder.parent.glob("*/place.json"))) < 2:
        assert time.monotonic() < deadline, "the jobs did not run side by side"
        time.sleep(0.05)
    return specloop.Eagle3(**options)
"""

# Brings loopback up in a new network namespace, and runs the command there.
ISOLATED = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def overrides(tmp_path):
    (tmp_path / "witness.py").write_text(WITNESS)
    drafter = ["drafter=eagle3", f"drafter._target_={tmp_path}/witness.py:Witness"]
    training = ["train.data.limit=10", "train.data.max_new_tokens=6", "train.epochs=1,2"]
    return [*drafter, *training, f"cache_dir={tmp_path}/cache"]


def checked_places(sweep):
    """Each job's process, CPUs and number of threads, once its results are seen to be right."""
    jobs = [sweep.job(number) for number in range(2)]
    trainings = [job.results["training"] for job in jobs]
    assert [training["steps"] for training in trainings] == [1, 2]
    assert sum(training["shards"] - training["cached_shards"] for training in trainings) == trainings[0]["shards"]
    assert all(job.results["metrics"]["identical_fraction"] == 1 for job in jobs) and jobs[0].tokens == jobs[1].tokens
    places = [json.loads((job.path / "place.json").read_text()) for job in jobs]
    assert all(process != os.getpid() and threads <= len(cpus) for process, cpus, threads in places)
    assert places[0][0] != places[1][0]
    return places


@pytest.mark.slow
def test_joblib(run, overrides):  # noqa: F811
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    from joblib.externals.loky import get_reusable_executor

    try:
        first, second = checked_places(run("+launcher=joblib", *overrides, sweep=True))
    finally:
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)
    assert len(first[1]) == len(second[1]) == len(os.sched_getaffinity(0)) // 2
    assert not set(first[1]) & set(second[1])


@pytest.mark.slow
def test_two_jobs_in_one_joblib_worker_have_their_own_helpers(run):  # noqa: F811
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    from joblib.externals.loky import get_reusable_executor

    versions = write_versions(DRAFTER)
    job = ["+launcher=joblib", "drafter=user", f"drafter.fn={versions},v2/mine.py:part,v1/mine.py:part", "data.limit=1"]
    try:
        sweep = run(*job, "hydra.job.chdir=true", sweep=True)
    finally:
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)
    assert most_proposed(sweep, 4) == [1, 2, 2, 1]


@pytest.mark.slow
def test_submitit_on_this_machine(run, overrides):  # noqa: F811
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    first, second = checked_places(run("+launcher=submitit_local", *overrides, sweep=True))
    assert len(first[1]) == len(second[1]) == len(os.sched_getaffinity(0)) // 2
    assert not set(first[1]) & set(second[1])


@pytest.mark.slow
def test_ray_on_this_machine(overrides, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_ray_launcher")
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("Ray is started only where it has no network but loopback")
    # Without this file Ray asks the clouds' metadata servers where it runs, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = dict(HOME=str(tmp_path), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    ray = ["init.address=local", "init.object_store_memory=80000000", "remote.num_gpus=0", "remote.num_cpus=1"]
    command = [*isolated, sys.executable, "-c", ISOLATED, sys.executable, "-m", "specloop.train_eval", "+launcher=ray"]
    command += [*QUICK, *overrides, *(f"hydra.launcher.ray.{each}" for each in ray), "hydra.sweep.dir=sweep"]
    with TemporaryDirectory() as short:  # a socket's path has 107 bytes at most
        environment = {**os.environ, **quiet, "RAY_TMPDIR": short}
        subprocess.run([*command, "+hydra.launcher.ray.init.num_cpus=2"], cwd=tmp_path, env=environment, check=True)
    first, second = checked_places(Folder(tmp_path / "sweep"))
    assert first[2] == second[2] == 1


def test_the_slurm_config_asks_for_a_gpu_for_each_job(tmp_path, monkeypatch):
    """Through the real launcher, up to the script that it would hand to `sbatch`."""
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    from hydra.utils import instantiate
    from submitit import SlurmExecutor

    def script(executor, submissions):
        raise InterruptedError(executor._make_submission_file_text("job", "0"))

    monkeypatch.setattr(SlurmExecutor, "affinity", classmethod(lambda _: 2))
    monkeypatch.setattr(SlurmExecutor, "_internal_process_submissions", script)
    with initialize_config_dir(CONFIG_DIR, version_base="1.3"):
        config = compose("config", ["+launcher=slurm", f"hydra.sweep.dir={tmp_path}"], return_hydra_config=True)
    launcher = instantiate(config.hydra.launcher)
    launcher.setup(hydra_context=None, task_function=None, config=config)
    with pytest.raises(InterruptedError) as caught:
        launcher.launch([[], []], 0)
    wanted = {"#SBATCH --gpus-per-node=1", "#SBATCH --cpus-per-task=8", "export OMP_NUM_THREADS=8"}
    assert wanted <= set(str(caught.value).splitlines())
