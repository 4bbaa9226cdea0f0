"""Drafters whose acceptance shows any slip in their state, and a policy that follows a script."""

from itertools import cycle

from specloop import MTP, DFlash, DraftModel, Eagle3, NGram, Policy
from tests.models import perturbed, random_prompts, tiny_target

VOCAB = 6  # so small that a random head is often right


def target(device="cpu"):
    return tiny_target(vocab_size=VOCAB, max_position_embeddings=256, device=device)


def prompts(lengths=(1, 9, 4, 17, 3)):
    return random_prompts(lengths, vocab=VOCAB)


# Each takes the target's device. Only a draft model needs it: a head follows its target.
DRAFTERS = {
    "ngram": lambda device="cpu": NGram(),
    "draft_model": lambda device="cpu": DraftModel(perturbed(target().model).to(device)),
    "eagle3": lambda device="cpu": Eagle3(load_format="dummy"),
    "mtp": lambda device="cpu": MTP(load_format="dummy", modules=3),
    "dflash": lambda device="cpu": DFlash(load_format="dummy"),
}


class Scripted(Policy):
    """Drafts these depths in turn, again and again; 0 drafts nothing."""

    def __init__(self, depths):
        self.depths, self.reports = cycle(depths), []

    def choose(self, batch_size):
        return self.shape.within(depth=depth) if (depth := next(self.depths)) else None

    def observe(self, report):
        self.reports.append(report)


def drafts_by_position(output):
    """The tree that was drafted after each number of new tokens, if one was."""
    drafts, position = {}, 1
    for tree, emitted in zip(output.trees, output.emitted_per_step, strict=True):
        if len(tree["tokens"]) > 1:
            drafts[position] = (tree["tokens"], tree["parents"])
        position += emitted
    return drafts
