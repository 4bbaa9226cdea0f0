import pytest
import torch

from specloop.evaluation import likelihood
from specloop.evaluation.likelihood import log_likelihoods
from tests.models import VOCAB, random_prompts, tiny_target


def by_transformers(model, prompt, output):
    with torch.no_grad():
        log_p = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    return float(log_p[range(len(output)), output].sum())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("prompt_length", [1, 2, 9, 13])
def test_equals_transformers_in_bounded_passes(family, prompt_length, monkeypatch):
    target = tiny_target(family)
    monkeypatch.setattr(likelihood, "_MOST_TOKENS", 4)
    monkeypatch.setattr(likelihood, "_MOST_LOGITS", 3 * VOCAB)
    passes, forward = [], target.forward

    def recorded(cache, blocks):
        outputs = forward(cache, blocks)
        passes.append((blocks[0].tokens.numel(), outputs[0].logits.numel()))
        return outputs

    monkeypatch.setattr(target, "forward", recorded)
    prompt, *outputs = random_prompts([prompt_length, 11, 1, 0, 6])
    outputs.append(outputs[0])
    expected = [by_transformers(target.model, prompt, output) for output in outputs]
    assert log_likelihoods(target, prompt, outputs) == pytest.approx(expected, abs=1e-4)
    assert all(tokens <= 4 and logits <= 3 * VOCAB for tokens, logits in passes)
    assert sum(tokens for tokens, _ in passes) == prompt_length - 1 + 11 + 1 + 6


def test_an_output_that_ends_at_the_context_limit():
    target = tiny_target("gpt2")
    prompt, output = random_prompts([120, 8])
    assert log_likelihoods(target, prompt, [output]) == pytest.approx([by_transformers(target.model, prompt, output)])
