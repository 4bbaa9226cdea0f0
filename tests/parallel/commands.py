"""The command line on forked ranks, in the environment that torchrun gives them."""

import multiprocessing
import os
import socket
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
import torch.distributed as dist

import specloop.cli.evaluation  # so that no rank has to import it
import specloop.train_eval

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_PATIENCE = 600  # seconds; only a hung test waits this long


class Ended(NamedTuple):
    codes: list[int]
    printed: list[str]  # by rank


def on_ranks(size, *arguments, cwd):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    meeting = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")

    def main(rank, log):
        os.chdir(cwd)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), XDG_CACHE_HOME=f"{cwd}/cache", **meeting, **LOOPBACK)
        os.environ.pop("HYDRA_FULL_ERROR", None)
        torch.set_num_threads(1)
        sys.argv = ["specloop", *arguments]
        sys.stdout = sys.stderr = log.open("w", buffering=1)
        specloop.train_eval.main()

    with TemporaryDirectory() as folder:
        logs = [Path(folder, str(rank)) for rank in range(size)]
        ranks = [multiprocessing.get_context("fork").Process(target=main, args=each) for each in enumerate(logs)]
        for process in ranks:
            process.start()
        try:
            store = dist.TCPStore(
                "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            for process in ranks:
                process.join(_PATIENCE)
            del store
        finally:
            for process in ranks:
                process.kill()
                process.join()
        return Ended([process.exitcode for process in ranks], [log.read_text() for log in logs])
