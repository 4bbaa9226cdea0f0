"""What the jobs of a sweep share through the cache."""

from specloop import Engine, Target
from specloop.evaluation import Rollout
from specloop.target.tiny import tiny_tokenizer
from tests.models import tiny_model


def test_another_chat_template_gets_its_own_rollout(tmp_path):
    model, chats, seen = tiny_model(vocab_size=258), [[{"role": "user", "content": "Hello"}]], []
    for opening in ("", "Be brief.\n"):
        tokenizer = tiny_tokenizer()
        tokenizer.chat_template = opening + tokenizer.chat_template
        target = Target(model, tokenizer=tokenizer)
        (output,) = Rollout(target, chats, max_new_tokens=6, cache_dir=tmp_path).outputs
        assert [output] == Engine(target).generate(chats, max_new_tokens=6)
        seen.append(output.token_ids)
    assert seen[0] != seen[1]
