import json

import pytest
import torch

from specloop import Eagle3, SpecloopError, Target, TrainingData
from specloop.data import Prompt, load_prompts
from specloop.data.conversation import Conversation
from specloop.target.tiny import tiny_tokenizer
from specloop.training.corpus import Text
from specloop.training.sources import count_overlap, gather, read_prompts

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say assistant\nplease"},
    {"role": "assistant", "content": "assistant"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": "Déjà vu"},
]


@pytest.fixture(scope="module")
def target():
    return Target.from_pretrained("tiny", device="cpu")


def conversation_texts(target, chat):
    examples = Conversation(target, chat, has_reply=True).examples()
    return [Text(*map(torch.tensor, example)) for example in examples]


def learned(target, texts):
    return [target.tokenizer.decode(text.tokens[text.supervised]) for text in texts]


def test_only_the_replies_and_their_end_tokens_count(target):
    (text,) = conversation_texts(target, CHAT)
    assert learned(target, [text]) == ["assistant<|end|>Déjà vu<|end|>"]
    assert text.tokens.tolist() == target.tokenizer.apply_chat_template(CHAT, return_dict=False)


def test_a_template_that_rewrites_history_gives_each_reply_its_own_text(target):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "{{ message.content }}",
        "{% if loop.last and message.role == 'assistant' %}Hm. {% endif %}{{ message.content }}",
    )
    texts = conversation_texts(Target(target.model, tokenizer=tokenizer), CHAT)
    assert learned(target, texts) == ["Hm. Déjà vu<|end|>", "Hm. assistant<|end|>"]


@pytest.mark.parametrize(
    "row",
    [
        lambda ask: {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": "Yes"}]},
        lambda ask: {"conversations": [{"from": "human", "value": ask}, {"from": "gpt", "value": "Yes"}]},
        lambda ask: {"instruction": ask, "input": "", "output": "Yes"},
        lambda ask: {"instruction": ask, "instances": [{"input": "", "output": "Yes"}]},
        lambda ask: {"Question": ask, "Answer": "Yes"},
    ],
)
def test_given_answers_are_read_from_each_layout(target, tmp_path, row):
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps(row(f"Is it {number}?")) + "\n" for number in range(5)))
    data = TrainingData(path=path, answers="given")
    sources = gather(target, read_prompts(data), data)
    assert learned(target, sources.texts) == ["Yes<|end|>"] * 4
    assert target.tokenizer.decode(sources.held_out[0].prompt_ids).endswith("?<|end|>\n<|start|>assistant\n")


def chats(*asks):
    return [[{"role": "user", "content": ask}, {"role": "assistant", "content": "A long reply"}] for ask in asks]


def test_a_text_cut_before_its_reply_is_skipped_and_counted(target):
    data = TrainingData(answers="given", max_length=25)
    sources = gather(target, chats("a", "b", "c", "far too long a question"), data)
    assert learned(target, sources.texts) == ["A lon"] * 2
    assert "1 of 4 training rows were skipped" in sources.notes[0]
    with pytest.raises(SpecloopError, match=r"2 of 2 training rows .* no answer within 25"):
        gather(target, chats("far too long a question", "another long question"), data)
    with pytest.raises(SpecloopError, match=r"2 of 3 training rows .* no assistant message"):
        gather(target, ["text", "with no", "replies"], data)


def test_given_answers_train(train, target):
    _, result = train(Eagle3(), target=target, data=dict(prompts=chats(*"abcdefghij"), answers="given"))
    assert (result["texts"], result["answer_tokens"], result["held_out_texts"]) == (8, 8 * 13, 2)


def test_a_repeated_prompt_is_never_on_both_sides(target):
    sources = gather(target, list("abcdefghij") * 3, TrainingData())
    held, trained = ({tuple(each.prompt_ids) for each in side} for side in (sources.held_out, sources.requests))
    assert (len(held), len(trained), held & trained) == (2, 8, set())


def test_overlap_ignores_case_and_spacing():
    training = [Prompt(0, "all", ("What is  RoPE?",))]
    evaluation = [Prompt(0, "all", ("Hello", "what is rope? ")), Prompt(1, "all", ("What is rope for?",))]
    assert count_overlap(training, evaluation) == 1


def test_the_bundled_training_prompts_are_many_varied_and_not_for_evaluation():
    prompts = read_prompts(TrainingData())
    assert len({prompt.turns for prompt in prompts}) == len(prompts) > 2000
    assert len({prompt.category for prompt in prompts}) == 6
    assert count_overlap(prompts, load_prompts()) == 0
