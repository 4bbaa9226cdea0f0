"""A GGUF file's tokenizer reads text as the one that it was written from."""

import json
import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer, LlamaTokenizer, Qwen2Tokenizer

from specloop import SpecloopError
from specloop.target.loading import load_tokenizer
from tests.target.gguf_files import MERGES, TOKENS, VOCABULARY, write

PIECES = [
    *(
        "the",
        " the",
        "I'll",
        "WE'RE",
        "1",
        "12",
        "12345",
        "3.14",
        "½",
        "٣٤",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "...",
        "?!",
    ),
    *("你好", "привет", "مرحبا", "é", "e\u0301", "🙂", "def f(x):", "<|im_start|>", "<|im_end|>", "<|endoftext|>"),
]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=seed % 12)) for seed in range(300)]
CHAT = [{"role": "user", "content": "Is 12 even?"}, {"role": "assistant", "content": "Да."}]

SPM_PIECES = ["▁t", "he", "▁the", "th", "▁", "t", "h", "e"]
SPM_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *SPM_PIECES]
SPM = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": SPM_TOKENS,
    "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(SPM_PIECES),
    "tokenizer.ggml.scores": [-float(index) for index in range(len(SPM_TOKENS))],
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
}


@pytest.fixture
def read(tmp_path):
    return lambda keys: load_tokenizer(write(tmp_path / "vocab.gguf", {"general.architecture": "llama"} | keys, {}))


def with_tokens(keys, tokens, kind):
    more = {"tokens": tokens, "token_type": [kind] * len(tokens), "scores": [0.0] * len(tokens)}
    return keys | {key: keys[key] + each for name, each in more.items() if (key := f"tokenizer.ggml.{name}") in keys}


@pytest.mark.slow
def test_smollm2s_tokenizer_and_template(read):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    original, templated = (
        Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")),
        AutoTokenizer.from_pretrained(name),
    )
    tokens = [original.id_to_token(index) for index in range(original.get_vocab_size())]
    special = original.get_added_tokens_decoder()
    keys = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if index in special else 1 for index in range(len(tokens))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]],
        "tokenizer.chat_template": templated.chat_template,
    }
    tokenizer = read(VOCABULARY | keys)
    assert tokenizer.get_vocab() == templated.get_vocab()
    for text in TEXTS:
        ids = original.encode(text).ids
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids, skip_special_tokens=True) == original.decode(ids)
    assert tokenizer.apply_chat_template(CHAT) == templated.apply_chat_template(CHAT)


def test_qwens_splitting(read):
    vocab = {token: index for index, token in enumerate(TOKENS)}
    original = Qwen2Tokenizer(vocab, [tuple(each.split()) for each in MERGES], extra_special_tokens=TOKENS[:3])
    tokenizer = read(VOCABULARY | {"tokenizer.ggml.pre": "qwen2"})
    words = [each.backend_tokenizer.pre_tokenizer.pre_tokenize_str for each in (tokenizer, original)]
    for text in TEXTS:
        assert tokenizer.encode(text) == original.encode(text)
        assert words[0](text) == words[1](text)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("gpt-2", ["Ġ", "Ġ", "12", "3", "4"]),
        ("smollm", ["ĠĠ", "1", "2", "3", "4"]),
        ("tekken", ["<|im_start|>", "Ġ", "Ġ", "1", "2", "3", "4"]),
        ("llama-bpe", ["<|im_start|>", "Ġ", "Ġ", "123", "4"]),  # no merge makes 123
    ],
)
def test_digits_and_bos_follow_the_pre_tokenizer(name, tokens, read):
    tokenizer = read(
        with_tokens(VOCABULARY, ["123"], 1) | {"tokenizer.ggml.pre": name, "tokenizer.ggml.bos_token_id": 1}
    )
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("  1234")) == tokens


def test_sentencepiece_merges_follow_the_scores(read):
    vocab = {token: index for index, token in enumerate(SPM_TOKENS)}
    original = LlamaTokenizer(vocab, [("▁", "t"), ("h", "e"), ("▁t", "he"), ("t", "h")], add_bos_token=True)
    tokenizer = read(SPM | {"tokenizer.ggml.metaspace.prepend_scheme": "first"})
    for text in [*TEXTS, "the</s>the"]:
        ids = original.encode(text)
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids) == original.decode(ids)
    # Without that key each stretch of text gets a space, as in llama.cpp.
    assert read(SPM).tokenize(" the</s>the") == ["▁", "▁the", "</s>", "▁the"]


def test_gemmas_runs_of_spaces_and_added_tokens(read):
    tokenizer = read(with_tokens(SPM, ["  ", "\n\n", "<b>"], 4) | {"tokenizer.ggml.add_space_prefix": False})
    ids = tokenizer.encode("the  the\n\n<b> the")
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "t", "he", "▁▁", "t", "he", "\n\n", "<b>", "▁the"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "the  the\n\n<b> the"


def test_padding_is_left_out_and_named_templates_are_kept(read):
    tokenizer = read(with_tokens(VOCABULARY, ["[PAD264]"], 5) | {"tokenizer.chat_template.tool_use": "tools"})
    assert len(tokenizer) == len(TOKENS)
    assert tokenizer.apply_chat_template(CHAT, chat_template="tool_use", tokenize=False) == "tools"
    assert tokenizer.apply_chat_template(CHAT, tokenize=False).startswith("<|im_start|>user\nIs 12 even?<|im_end|>")


def test_a_file_may_have_no_tokenizer(read):
    assert read({"tokenizer.ggml.model": "none"}) is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (VOCABULARY | {"tokenizer.ggml.merges": ["x y"]}, "merge 'x y' does not fit"),
        (VOCABULARY | {"tokenizer.ggml.merges": None}, "lacks tokenizer.ggml.merges"),
        (VOCABULARY | {"tokenizer.ggml.token_type": [1]}, "1 entries for 264 tokens"),
        (VOCABULARY | {"tokenizer.ggml.normalizer.lowercase": True}, "normalizer.lowercase"),
        (with_tokens(VOCABULARY, ["he"], 1), "a token twice"),
        (SPM | {"tokenizer.ggml.scores": [-1000.0] * len(SPM_TOKENS)}, "order of its tokenizer's merges is lost"),
    ],
)
def test_a_tokenizer_that_cannot_be_reproduced_is_refused(keys, message, read):
    with pytest.raises(SpecloopError, match=message):
        read(keys)
