"""Real processes over gloo on loopback. They are forked, because a fresh one spends seconds on imports."""

import multiprocessing
import os
import pickle
import sys
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch.distributed as dist

from specloop.parallel import Parallel
from specloop.parallel.shards import CAN_SHARD

_PATIENCE = 600  # seconds; only a hung test waits this long


def launch(work, *, pipeline=1, tensor=1, data=1, timeout=120, ignore=(), loads=True):
    """Each rank's `work(parallel)`, or the exception that it raised. None for a rank that died, or is in `ignore`."""
    if tensor > 1 and loads and not CAN_SHARD:
        pytest.skip("this transformers cannot shard")
    size = pipeline * tensor * data

    def main(rank, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
        try:
            parallel = Parallel(pipeline=pipeline, tensor=tensor, data=data, timeout=timeout, device="cpu")
            result = work(parallel)
        except Exception as error:
            traceback.print_exc()
            result = error
        Path(folder, str(rank)).write_bytes(pickle.dumps(result))

    with TemporaryDirectory() as folder:
        ranks = [multiprocessing.get_context("fork").Process(target=main, args=(rank, folder)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            for rank, process in enumerate(ranks):
                if rank not in ignore:
                    process.join(_PATIENCE)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        files = [Path(folder, str(rank)) for rank in range(size)]
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
