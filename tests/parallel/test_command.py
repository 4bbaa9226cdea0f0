"""`torchrun -m specloop.train_eval` against one process."""

import json
import os
import random
import signal
import socket
import subprocess
import sys

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from specloop import Sampling, SpecloopError, Target
from specloop.cli.config import composed
from specloop.cli.settings import Settings
from specloop.data import Prompt
from specloop.engine import Output
from specloop.evaluation.schedule import Schedule
from specloop.parallel.shards import CAN_SHARD
from tests.cli.conftest import Folder
from tests.parallel.commands import LOOPBACK, on_ranks

JOB = [
    *("target=tiny", "target.dtype=float64", "logger=none", "eval.report=false"),
    *("data.path=prompts.jsonl", "data.max_new_tokens=8"),
]
# Equal prompts have noise streams of their own, and a later turn holds the answers before it.
TURNS = [["ab ab ab", "again"], ["cd cd"], ["cd cd"], ["long " * 6, "and", "so"], ["cd cd"]]
# It remembers, and kills its rank at the long prompt for as long as a file says so.
DRAFTER = """
import os, signal
following = {}
def guess(history, max_tokens):
    if os.path.exists("stop") and len(history) > int(open("stop").read()):
        os.kill(os.getpid(), signal.SIGKILL)
    following.update(zip(history, history[1:]))
    return [following.get(history[-1], 0)]
"""
MINE = ["drafter=user", "drafter.fn=mine.py:guess", "eval.count_repeats=true"]


@pytest.fixture
def command(tmp_path):
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"turns": turns}) + "\n" for turns in TURNS))
    (tmp_path / "mine.py").write_text(DRAFTER)
    return lambda size, *overrides, flags=(): on_ranks(size, *JOB, *overrides, *flags, cwd=tmp_path)


@pytest.fixture
def run(command, tmp_path):
    """The one folder that a command adds under runs/, which Hydra names by the clock."""

    def succeed(size, *overrides, writer=0, sweep=False):
        before = set(tmp_path.glob("runs/*"))
        ended = command(size, *overrides, flags=["-m"] * sweep)
        assert ended.codes == [0] * size, ended.printed
        assert [rank for rank, text in enumerate(ended.printed) if "Results:" in text] == [writer]
        assert not any(text for rank, text in enumerate(ended.printed) if rank not in (0, writer))
        (folder,) = set(tmp_path.glob("runs/*")) - before
        return Folder(folder)

    return succeed


def assert_same(found, expected):
    """But for their hits: a split target has no prefix cache, and each copy has its own."""
    ours, theirs = ([row | {"cached_tokens": 0} for row in each.untimed] for each in (found, expected))
    assert ours == theirs
    assert found.results["counts"] == expected.results["counts"]
    assert len(found.results["rounds"]) == len(expected.results["rounds"])
    assert sorted(os.listdir(found.path)) == sorted(os.listdir(expected.path))  # noqa: PTH208


def has_note(folder, words):
    return any(words in note for note in folder.results["notes"])


def test_waves_are_one_processs_rounds():
    target, draw = Target.from_pretrained("tiny"), random.Random(0)

    def asked(prompts, batch_size, width):
        schedule, rounds = Schedule(target, prompts, max_new_tokens=2, sampling=Sampling(temperature=1)), []
        for wave in schedule.waves(batch_size, width):
            assert len(wave) <= width
            rounds += wave
            for question in (question for questions in wave for question in questions):
                schedule.answer(question, Output(id=0, category="", prompt_ids=[], text=str(question.place[0] % 2)))
        return rounds

    for _ in range(20):
        turns = [("a",) * draw.randint(1, 3) for _ in range(draw.randint(1, 20))]
        prompts = [Prompt(id=index, category="any", turns=each) for index, each in enumerate(turns)]
        batch_size = draw.randint(1, 2)
        assert asked(prompts, batch_size, draw.randint(2, 4)) == asked(prompts, batch_size, 1)


@pytest.mark.slow
def test_two_copies_give_one_processs_results_for_each_method(run):
    methods = ["tree=chain,static", "sampling.temperature=0,0.8", "data.limit=3"]
    sweeps = []
    for ranks in (1, 2):
        ngram = run(ranks, *methods, "drafter=ngram", f"parallel.data={ranks}", sweep=True)
        heads = run(
            ranks, *methods, "drafter=eagle3,mtp", "++drafter.load_format=dummy", f"parallel.data={ranks}", sweep=True
        )
        sweeps.append([*map(ngram.job, range(4)), *map(heads.job, range(8))])
    for alone, shared in zip(*sweeps, strict=True):
        assert_same(shared, alone)
        assert has_note(shared, "Tokens/s are per copy") and not has_note(shared, "may remember")


@pytest.mark.slow
def test_every_layout_gives_one_processs_results(run):
    job = ["drafter=eagle3", "drafter.load_format=dummy", "tree=dynamic", "sampling.temperature=0.8"]
    job += ["data.max_new_tokens=4", "profile=true"]
    alone = run(1, *job)
    for pipeline, tensor, data in [(2, 1, 1), (2, 1, 2), *[(1, 2, 1)] * CAN_SHARD]:
        sizes = dict(pipeline=pipeline, tensor=tensor, data=data)
        split = run(2 * data, *job, *(f"parallel.{key}={size}" for key, size in sizes.items()), writer=1)
        assert_same(split, alone)
        assert split.results["environment"]["parallel"] == sizes
        assert split.results["environment"]["matmul"].keys() == {"torch"}
        assert not has_note(split, "may remember")


@pytest.mark.slow
def test_a_split_target_ranks_tokens_as_a_whole_one_does(run, monkeypatch):
    monkeypatch.setattr("specloop.drafters.ranking._PROMPTS", 2)
    monkeypatch.setattr("specloop.drafters.ranking._NEW_TOKENS", 16)
    job = ["drafter=draft_model", "drafter.name=tiny", "drafter.vocab_size=128", "data.max_new_tokens=4"]
    alone, split = run(1, *job), run(2, *job, "parallel.pipeline=2", writer=1)
    assert split.results["counts"] == alone.results["counts"]
    assert 0 < split.results["metrics"]["vocabulary_coverage"] == alone.results["metrics"]["vocabulary_coverage"] < 1


@pytest.mark.slow
def test_two_copies_replay_and_use_a_cached_baseline(run):
    job = ["eval.mode=live,replay", "eval.baseline=cached", "eval.batch_size=1", "sampling.temperature=0.8"]
    alone, shared = (run(n, *job, f"parallel.data={n}", f"cache_dir=cache{n}", sweep=True) for n in (1, 2))
    for number in range(2):
        assert_same(shared.job(number), alone.job(number))


@pytest.mark.slow
def test_two_copies_train_and_then_evaluate(run):
    job = ["drafter=eagle3", "train.data.limit=10", "train.data.max_new_tokens=6", "train.epochs=1"]
    job += ["train/optimizer=adamw", "train.precision=full", "data.limit=2"]
    alone, shared = (run(n, *job, f"parallel.data={n}", f"cache_dir=cache{n}") for n in (1, 2))
    assert_same(shared, alone)
    assert_close(*(load_file(each.path / "drafter/model.safetensors") for each in (shared, alone)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["parallel.data=2", "parallel.pipeline=2"])
@pytest.mark.sample(1)
def test_a_killed_rank_ends_the_job_and_the_same_command_carries_on(command, run, tmp_path, layout):
    copies, job, folder = layout.endswith("data=2"), [*MINE, layout], Folder(tmp_path / "job")
    whole = run(2, *job, writer=0 if copies else 1)
    assert has_note(whole, "may remember") == copies
    (tmp_path / "stop").write_text(str(len(whole.outputs[4]["prompt_ids"]) - 1))
    ended = command(2, *job, "hydra.run.dir=job")
    assert ended.codes == [1, -signal.SIGKILL]
    assert "another rank" in ended.printed[0] and "Traceback" not in ended.printed[0]
    finished = 2 if copies else 3
    assert len((folder.path / "outputs.partial.jsonl").read_text().splitlines()) == finished

    (tmp_path / "stop").unlink()
    assert command(2, *job, "hydra.run.dir=job", "parallel.timeout=300").codes == [0, 0]
    assert has_note(folder, f"The first {finished} rounds")
    assert folder.tokens == whole.tokens
    assert folder.untimed == whole.untimed if copies else has_note(folder, "lost any memory")


@pytest.mark.parametrize(
    ("size", "overrides", "message"),
    [
        (2, [], "is 1, but the job's world size is 2"),
        (1, ["parallel.pipeline=2"], "start it with torchrun --nproc-per-node 2"),
        (3, ["parallel.tensor=3"], "parallel.tensor=3 does not divide"),
        (2, ["parallel.pipeline=2", "drafter=eagle3"], "cannot be trained against a split target"),
        (2, ["parallel.pipeline=2", "drafter=mtp"], "cannot be trained against a split target"),
        (2, ["parallel.data=2", "cache_dir=${oc.env:RANK}"], "the ranks differ in cache_dir"),
    ],
)
@pytest.mark.sample(2)
def test_a_refusal_is_said_once(command, size, overrides, message):
    ended = command(size, *overrides)
    assert ended.codes == [1] * size
    assert ["Starting specloop" in text for text in ended.printed] == [True] + [False] * (size - 1)
    (line,) = [line for line in "".join(ended.printed).splitlines() if "Error" in line or message in line]
    assert line.startswith("Error: ") and message in line


@pytest.mark.parametrize(
    ("overrides", "ranks", "message"),
    [
        (("parallel.tensor=2", "eval.mode=replay"), True, "eval.mode=replay needs a rollout"),
        (("parallel.pipeline=2", "eval.baseline=cached"), True, "eval.baseline=cached needs a rollout"),
        (("parallel.data=2", "eval.arrival_rate=1"), True, "needs parallel.data=1"),
        (("+parallel.stages=2",), True, "a key of parallel"),
        (("parallel.data=2",), False, "this runs in one process"),
    ],
)
def test_settings_that_cannot_be_served(overrides, ranks, message):
    with pytest.raises(SpecloopError, match=message):
        Settings(composed(overrides, None), ranks=ranks)


@pytest.mark.slow
def test_torchrun_itself(run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    job = ["--nproc-per-node=2", "-m", "specloop.train_eval", "-m", *JOB, "parallel.pipeline=2", "tree.depth=2,3"]
    ended = subprocess.run([*torchrun, *job], cwd=tmp_path, env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("Results:") == 2 and ended.stdout.count("Launching 2 jobs") == 1
    (sweep,) = tmp_path.glob("runs/*")
    assert_same(Folder(sweep).job(1), run(1, "tree.depth=3"))
