"""Putting a checkpoint's tensors into a head, strictly, and taking them out."""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from specloop.core.vocabulary import DraftVocabulary
from specloop.drafters.checkpoints.files import Config, Tensors, section
from specloop.drafters.head import Head
from specloop.errors import SpecloopError, require_int
from specloop.target import Target

H = TypeVar("H", bound=Head)

EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"
# Trainers leave these behind. They follow from the config or the target, and take no part in drafting.
_LEFTOVERS = ("rotary_emb.inv_freq", "verifier_lm_head.weight", "verifier_norm.weight")


def randomised(head: H, config: Config, target: Target) -> H:
    size = draft_size(config, target)
    vocabulary = DraftVocabulary.spread(size, target.vocab_size)
    embedding, lm_head = (
        None if table.shape[1] == width else torch.randn(rows, width) * width**-0.5
        for table, rows, width in zip(_target_tables(target), (target.vocab_size, size), head.table_widths, strict=True)
    )
    return head.randomise().set_tables(target, vocabulary=vocabulary, embedding=embedding, lm_head=lm_head)


def filled(
    head: H,
    tensors: Tensors,
    config: Config,
    target: Target,
    *,
    stored_name: Callable[[str], str] = str,
    split: Callable[[Tensors], Tensors] = dict,
    needs: Collection[str] = (),
) -> H:
    """Load a checkpoint's tensors into the head, and return the head.

    stored_name  gives the checkpoint's name for each of the head's tensors.
    split        turns the head's tensors into views that are cut as the checkpoint cuts them.
    needs        the tables that this layout never borrows.
    """
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(_LEFTOVERS)}
    size = draft_size(config, target)
    vocabulary = _vocabulary(tensors.pop("d2t", None), tensors.pop("t2d", None), size, target.vocab_size)
    dtype = torch.promote_types(target.dtype, torch.float32)
    for name, buffer in head.cast(dtype).named_buffers():
        if name in head.state_dict() and buffer.is_floating_point():  # a router's bias, and not the rotary frequencies
            buffer.data = buffer.to(dtype)
    if head.is_changed() and "feature_scale" in tensors:
        head.feature_scale = torch.empty_like(tensors["feature_scale"], dtype=dtype)
    slots = split(head.state_dict())
    if head.is_changed() and "head" not in section(config, "specloop"):  # it starts from a stock head's weights
        added = {name for name, _ in head.named_parameters()} | {name for name, _ in head.named_buffers()}
        absent = {name for name in added - head.stock_weights if stored_name(name) not in tensors}
        slots = {name: slot for name, slot in slots.items() if name not in absent}
    shapes = {name: tuple(slot.shape) for name, slot in slots.items()}

    own_tables = section(config, "specloop").get("own_tables") or ()
    needs = {*needs, *(f"{table}.weight" for table in own_tables)}
    if size < target.vocab_size:
        needs = {*needs, LM_HEAD}
    theirs = dict(zip((EMBEDDING, LM_HEAD), _target_tables(target), strict=True))
    for name, rows, width in zip(theirs, (target.vocab_size, size), head.table_widths, strict=True):
        if name in needs or stored_name(name) in tensors or theirs[name].shape[1] != width:
            shapes[name] = (rows, width)
    whole = {stored_name(name) for name, slot in slots.items() if not slot.is_floating_point()}
    _check(tensors, {stored_name(name): shape for name, shape in shapes.items()}, whole)

    for name, slot in slots.items():
        slot.copy_(tensors.pop(stored_name(name)))
    if vocabulary:
        theirs[LM_HEAD] = theirs[LM_HEAD][vocabulary.ids.to(target.device)]
    embedding, lm_head = (_unless_equal(tensors.get(stored_name(name)), table) for name, table in theirs.items())
    return head.set_tables(target, vocabulary=vocabulary, embedding=embedding, lm_head=lm_head)


def exported(head: Head, *, needs: Collection[str] = ()) -> Tensors:
    """Borrowed tables are left out, except those in `needs` and a reduced `lm_head`, which engines cannot cut."""
    tensors, vocabulary = head.tensors(), head.vocabulary
    if "embed_tokens" in head.borrowed and EMBEDDING not in needs:
        del tensors[EMBEDDING]
    if "lm_head" in head.borrowed and not vocabulary and LM_HEAD not in needs:
        del tensors[LM_HEAD]
    return tensors | ({"d2t": vocabulary.d2t, "t2d": vocabulary.t2d} if vocabulary else {})


def _target_tables(target: Target) -> tuple[Tensor, Tensor]:
    model = target.held_model
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, lm_head = (target.table(table)[: target.vocab_size] for table in tables)
    return embedding, lm_head


def _unless_equal(own: Tensor | None, theirs: Tensor) -> Tensor | None:
    """A copy of the target's table is not kept in memory twice."""
    return None if own is None or torch.equal(own.to(theirs), theirs) else own


def draft_size(config: Config, target: Target) -> int:
    size = target.vocab_size if config.get("draft_vocab_size") is None else config["draft_vocab_size"]
    require_int("its draft_vocab_size", size, 1)
    if size > target.vocab_size:
        raise SpecloopError(f"its draft_vocab_size, {size}, exceeds the target's vocabulary of {target.vocab_size}")
    return size


def _vocabulary(d2t: Tensor | None, t2d: Tensor | None, size: int, target_size: int) -> DraftVocabulary | None:
    if d2t is None:
        if size < target_size:
            raise SpecloopError(f"it predicts {size} of {target_size} tokens, and d2t, which says which, is missing")
        return None
    vocabulary = DraftVocabulary(d2t, target_size)
    if len(vocabulary) != size:
        raise SpecloopError(f"d2t has {len(vocabulary)} entries, but draft_vocab_size is {size}")
    if size == target_size and not d2t.any():
        return None
    if t2d is not None and not torch.equal(t2d.bool(), vocabulary.t2d):
        raise SpecloopError("d2t and t2d disagree about which tokens the head predicts")
    return vocabulary


def _check(tensors: Tensors, shapes: dict[str, tuple[int, ...]], integers: Collection[str]) -> None:
    strays = {"missing": shapes.keys() - tensors.keys(), "unused": tensors.keys() - shapes.keys()}
    if problems := [f"{problem} tensors: {_some(names)}" for problem, names in strays.items() if names]:
        raise SpecloopError("; ".join(problems))
    for name, tensor in tensors.items():
        if tensor.shape != shapes[name]:
            expected = list(shapes[name])
            raise SpecloopError(f"{name} has shape {list(tensor.shape)}; its config, taps and target need {expected}")
        if name not in integers and (not tensor.is_floating_point() or tensor.itemsize < 2):
            raise SpecloopError(f"{name} is stored as {tensor.dtype}, with no scales to restore it by")
        if not tensor.isfinite().all():
            raise SpecloopError(f"{name} holds NaN or infinity")


def _some(names: Iterable[str], shown: int = 4) -> str:
    names = sorted(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
