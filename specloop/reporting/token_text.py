"""The text of single tokens, for readers of a run who have no tokenizer."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from specloop.engine import Output


def text_fields(output: Output, tokenizer: Any) -> dict[str, Any]:
    """The fields of outputs.jsonl that need the tokenizer."""
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    fields = {"prompt": decode(output.prompt_ids), "pieces": token_texts(output.token_ids, output.text, tokenizer)}
    if (trees := output.trees) is not None:
        # After another token, because SentencePiece drops the space that begins a text.
        lead = tokenizer.encode("a", add_special_tokens=False)
        tokens, known = sorted({token for tree in trees for token in tree["tokens"]}), decode(lead)
        fields["tree_pieces"] = {str(token): decode([*lead, token]).removeprefix(known) for token in tokens}
    return fields


def token_texts(token_ids: Sequence[int], text: str, tokenizer: Any) -> list[str]:
    """`text` cut into one piece for each token. A character belongs to the token that completes it."""
    decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    ends = [0]
    # Tokens before `settled` make text[:offset]. Those from `context` on are decoded with the rest, for their spaces.
    context = settled = offset = 0
    for stop in range(1, len(token_ids) + 1):
        new = decode(token_ids[context:stop])[len(decode(token_ids[context:settled])) :]
        complete = commonprefix([new, text[offset : offset + len(new)]])  # noqa: RUF071
        ends.append(max(ends[-1], offset + len(complete)))
        if new and not new.endswith("\ufffd"):
            context, settled, offset = settled, stop, offset + len(new)
    ends[-1] = len(text)
    return [text[start:end] for start, end in pairwise(ends)]
