"""From what a caller passes to checked requests, and findings on what of it does not reach the model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from specloop import data
from specloop.core.sampling import Sampling, Streams
from specloop.data.conversation import Conversation, count_remarks, source_of
from specloop.data.prompt import check_chat_options
from specloop.data.settings import IF_DATA
from specloop.engine.request import Request
from specloop.errors import SpecloopError, require_choice, require_instance, require_int
from specloop.findings import Finding
from specloop.guided import compile_grammar
from specloop.target import Target

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any] | data.Prompt

# The settings of a generation_config that change `generate`'s tokens, and the values at which they do nothing.
_NEUTRAL = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale", "num_beams"), 1),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("stop_strings", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    "watermarking_config": None,
}
_NEUTRAL_IN_SAMPLING = dict(top_k=0, top_p=1, min_p=0, top_h=None, typical_p=1, epsilon_cutoff=0, eta_cutoff=0)


def make_requests(
    target: Target,
    prompts: Sequence[Prompt],
    max_new_tokens: int | Sequence[int],
    sampling: Sampling | Sequence[Sampling] | None,
    template_kwargs: Mapping[str, Any] | None = None,
    *,
    first_index: int = 0,
    first_repeat: int = 0,
) -> tuple[list[Request], list[Finding]]:
    """The requests of one call, and its findings."""
    if isinstance(prompts, str | Mapping | data.Prompt):
        raise SpecloopError("prompts must be a list; for a single prompt, pass [prompt]")
    check_chat_options("", None, template_kwargs)
    prompts, streams = list(prompts), Streams(first_repeat)
    limits = _one_each("max_new_tokens", max_new_tokens, len(prompts))
    settings = _one_each("sampling", Sampling() if sampling is None else sampling, len(prompts))
    requests, conversations = [], []
    for index, (prompt, limit, setting) in enumerate(zip(prompts, limits, settings, strict=True), first_index):
        try:
            check_settings(target, limit, setting)
            conversations.append(conversation := Conversation(target, prompt, index, template_kwargs=template_kwargs))
            request = next_request(target, conversation, limit, setting.seeded(), streams)
            requests.append(replace(request, drew_seed=True) if setting.seed is None else request)
        except SpecloopError as error:
            raise SpecloopError(f"{source_of(prompt, index)}: {error}") from error
        if len(conversation.prompt.turns) > 1:
            conversation.remark("only the first turn was asked, whereas a Rollout asks them all")
    used = [request.sampling for request in requests]
    return requests, count_remarks(conversations) + generation_config_findings(target, used)


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value] * count
    if len(values) != count:
        raise SpecloopError(f"{name} has {len(values)} entries for {count} prompts")
    return values


def check_settings(target: Target, max_new_tokens: int, sampling: Sampling) -> None:
    require_int("max_new_tokens", max_new_tokens, 1)
    require_instance("sampling", sampling, Sampling, "use Sampling(temperature=...)")
    _require_tokenizer(target, sampling)


def _require_tokenizer(target: Target, sampling: Sampling) -> None:
    if sampling.stop and target.tokenizer is None:
        raise SpecloopError(f"stop strings need a tokenizer, and {target.name} has none")


def next_request(
    target: Target, conversation: Conversation, max_new_tokens: int, sampling: Sampling, streams: Streams
) -> Request:
    """For the conversation's next turn. A row's own limit and settings take the place of the run's."""
    row, prompt_ids = conversation.prompt, conversation.prompt_ids()
    limit = _length_limit(target, len(prompt_ids), row.max_new_tokens or int(max_new_tokens))
    sampling = row_sampling(target, sampling, conversation, prompt_ids)
    with _naming_the_row_key(conversation):
        # Now, so that neither a timing nor the decoding thread pays for it.
        compiled = compile_grammar(target, sampling)
    return Request(
        id=row.id,
        category=row.category,
        prompt_ids=prompt_ids,
        limit=limit,
        sampling=sampling,
        stream=streams.next(sampling.seed, prompt_ids),
        compiled=compiled,
    )


def row_sampling(target: Target, sampling: Sampling, conversation: Conversation, prompt_ids: Sequence[int]) -> Sampling:
    """The run's settings, then the row's. A guide waits for the end of any reasoning that the prompt opens."""
    if own := conversation.prompt.sampling:
        for name in own:
            require_choice("each key of a row's sampling", name, vars(sampling))
        with _naming_the_row_key(conversation):
            sampling = replace(sampling, **own).seeded()
        _require_tokenizer(target, sampling)
    if sampling.guide is None or sampling.guide_after is not None or target.tokenizer is None:
        return sampling
    kind, text = sampling.guide
    marker = conversation.reasoning_end(prompt_ids)
    if marker is None or (kind != "json_schema" and marker in text):  # such a grammar describes the reasoning too
        return sampling
    return replace(sampling, guide_after=marker)


@contextmanager
def _naming_the_row_key(conversation: Conversation) -> Iterator[None]:
    try:
        yield
    except SpecloopError as error:
        if not conversation.prompt.sampling:
            raise
        raise SpecloopError(f"{error}; {IF_DATA}") from error


def _length_limit(target: Target, length: int, max_new_tokens: int) -> int:
    if length >= target.context_limit:
        raise SpecloopError(
            f"its {length} tokens leave no room in the context of {target.name}, which is {target.context_limit}"
        )
    limit = min(length + max_new_tokens, target.context_limit)
    if target.exact_length and limit > target.exact_length[0]:
        exact, cause = target.exact_length
        raise SpecloopError(
            f"its {length} tokens and {max_new_tokens} new ones pass {exact}, where {cause} makes the logits "
            f"of {target.name} depend on the shape of a forward pass; shorten it or lower max_new_tokens"
        )
    return limit


def generation_config_findings(target: Target, samplings: Iterable[Sampling]) -> list[Finding]:
    """What the model's own `generate` would apply, and these settings neither apply nor replace."""
    config, default = target.held_model.generation_config, Sampling()
    neutral: dict[str, Any] = dict(_NEUTRAL)
    samplings = list(samplings)
    if getattr(config, "do_sample", None) and any(sampling.temperature > 0 for sampling in samplings):
        neutral |= _NEUTRAL_IN_SAMPLING  # a greedy `generate` leaves these out too
    shipped = {
        name: value for name, off in neutral.items() if (value := getattr(config, name, None)) not in (None, off, [])
    }
    if not shipped:
        return []
    keyed, keyless = [], []
    for name, value in shipped.items():
        if not hasattr(default, key := "stop" if name == "stop_strings" else name):
            keyless.append(name)
        elif any(getattr(sampling, key) == getattr(default, key) for sampling in samplings):
            keyed.append(f"sampling.{key}={value!r}")
    start = f"The generation_config of {target.name} has settings that this run leaves out"
    remedies = []
    if keyed:
        remedies.append(f"; to apply them, set {' '.join(keyed)}.")
    if keyless:
        remedies.append(f", and that specloop has no key for: {', '.join(keyless)}.")
    return [Finding("unapplied_generation_config", start + remedy) for remedy in remedies]
