"""What training reads: the same prompt as decoding does, and nothing from the padding."""

import pytest
import torch
from tokenizers.processors import TemplateProcessing

from specloop import MTP, DFlash, Eagle3, Engine, Sampling, Target, Training, TrainingData
from specloop.data import Prompt
from specloop.data.conversation import Conversation
from specloop.evaluation.live import LiveEvaluation
from specloop.rollouts.text import Text
from specloop.target.tiny import tiny_tokenizer
from specloop.training.sources import gather
from specloop.training.teacher import Teacher
from tests.models import tiny_model


def test_a_chat_has_one_bos_in_generation_evaluation_and_training():
    """As in Llama 3, the tokenizer adds a BOS to any text, and the template writes one too."""
    tokenizer = tiny_tokenizer()
    bos = tokenizer.bos_token_id
    adding = TemplateProcessing(single=f"{tokenizer.bos_token} $A", special_tokens=[(tokenizer.bos_token, bos)])
    tokenizer.backend_tokenizer.post_processor = adding
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template.replace("<|start|>", "")
    target = Target(tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id), tokenizer=tokenizer)
    chat, prompts = [{"role": "user", "content": "Why?"}], [Prompt(0, "all", ("Why?",)), Prompt(1, "all", ("How?",))]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert expected.count(bos) == 1

    as_chat, as_text = Engine(target).generate([chat, "Why?"], max_new_tokens=1)
    assert as_chat.prompt_ids == expected and as_text.prompt_ids.count(bos) == 1
    (round_,) = LiveEvaluation(Engine(target), prompts[:1], max_new_tokens=2, sampling=Sampling())
    assert round_.turns[0].output.prompt_ids == expected
    sources = gather(target, prompts, TrainingData())
    assert expected in [request.prompt_ids for request in (*sources.requests, *sources.held_out)]
    (text,) = Conversation(target, [*chat, {"role": "assistant", "content": "So."}], has_reply=True).examples()
    assert text.token_ids[: len(expected)] == expected and text.loss_mask.index(True) == len(expected)


@pytest.mark.parametrize("kind", [Eagle3, MTP, DFlash])
def test_a_target_that_gives_nan_for_padding_leaves_loss_and_gradients_finite(kind):
    model = tiny_model()
    model.model.embed_tokens.register_forward_hook(
        lambda module, ids, states: states.masked_fill(ids[0][..., None] == 0, torch.nan)
    )
    target, drafter = Target(model), kind(load_format="dummy")
    Engine(target, drafter=drafter)
    texts = [Text(torch.arange(1, 1 + length), torch.arange(length) >= 3) for length in (6, 15)]
    batch = Teacher(target, drafter.taps, Training(), "torch").batch(texts)
    assert target.read(batch.tokens[0], drafter.taps).features[0, 6:].isnan().all()
    loss = drafter.loss(batch)
    gradients = torch.autograd.grad(loss, [weight for weight in drafter.parameters() if weight.requires_grad])
    assert loss.isfinite() and all(gradient.isfinite().all() for gradient in gradients)
