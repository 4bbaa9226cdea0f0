import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from specloop.reporting.token_text import token_texts
from specloop.target.tiny import tiny_tokenizer


def test_a_character_belongs_to_the_token_that_completes_it():
    tokenizer = tiny_tokenizer()
    ids = [*tokenizer.encode("aé😀b"), tokenizer.eos_token_id]
    assert token_texts(ids, "aé😀b", tokenizer) == ["a", "", "é", "", "", "", "😀", "b", ""]
    assert token_texts(tokenizer.encode("ab!?"), "ab", tokenizer) == ["a", "b", "", ""]  # cut before a stop string


def test_among_invalid_bytes_each_letter_stays_with_its_token():
    tokenizer, rng = tiny_tokenizer(), random.Random(0)
    for _ in range(20):
        ids = [rng.randrange(258) for _ in range(20)]
        text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        found = token_texts(ids, text, tokenizer)
        assert "".join(found) == text
        for token, piece in zip(ids, found, strict=True):
            if (letter := tokenizer.decode([token])).isalnum():
                assert piece.endswith(letter)


def test_a_sentencepiece_word_keeps_its_space():
    backend = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "<s>": 2}, unk_token="<s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    assert token_texts([0, 2, 1, 0], "one two one", tokenizer) == ["one", "", " two", " one"]
