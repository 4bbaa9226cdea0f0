"""The logprobs of a prompt's own tokens, a chunk at a time, so that decoding goes on between the chunks."""

from collections.abc import Iterator, Sequence

from specloop.errors import SpecloopError
from specloop.evaluation.likelihood import TeacherForcing
from specloop.serve.job import Job
from specloop.target import Target

# The tokens of a chunk, which then costs about as much as a step of a full batch.
_CPU_CHUNK, _GPU_CHUNK = 64, 256


def score_prompts(target: Target, job: Job) -> Iterator[bool]:
    """Fills the job's prompt scores. It pauses after each forward pass, and yields whether a prompt is complete."""
    for first_choice in range(0, len(job.requests), job.body.repeats):
        logprobs: list[float | None] = [None]
        top_logprobs: list[dict[int, float] | None] = [None]
        for own, tops in _chunk_scores(target, job.requests[first_choice].prompt_ids, job.body.top_count or 0):
            logprobs += own
            top_logprobs += tops
            yield False
        job.set_scores(first_choice, logprobs, top_logprobs)
        yield True


def warm_up_scoring(target: Target, context: int) -> None:
    """On a GPU, compile the kernels of a whole chunk, a short one and a single token before a client needs them."""
    if target.device.type != "cpu":
        for length in (2, 9, _GPU_CHUNK + 18):
            list(_chunk_scores(target, [0] * min(length, context), 1))


def _chunk_scores(
    target: Target, prompt_ids: Sequence[int], top_count: int
) -> Iterator[tuple[list[float], list[dict[int, float]]]]:
    """For the tokens after the first: their logprobs, and the `top_count` likeliest tokens at their positions."""
    scored = prompt_ids[1:]
    forcing = TeacherForcing(target, prompt_ids[:1], len(scored))
    for span, logits in forcing.logits(scored, _CPU_CHUNK if target.device.type == "cpu" else _GPU_CHUNK):
        logprobs = logits.float().log_softmax(1)
        if logprobs.isnan().any():
            raise SpecloopError("the logits of the prompt hold NaN or +inf")
        best = logprobs.topk(min(top_count, target.vocab_size))
        own = logprobs.gather(1, best.indices.new_tensor(scored[span])[:, None])[:, 0]
        rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        yield own.tolist(), [dict(zip(tokens, values, strict=True)) for tokens, values in rows]
