"""Seeing where rounding flips a discrete choice inside the target: a route to an expert, or a quantised activation.

`ChoiceWitness` notes each token's choices while requests are decoded. `Follower` is a plain pass that takes the noted
route wherever its own is a near-tie, so its logits are comparable at every position, however many routes flipped.
Quantised activations are too many to keep, so it only notes the positions at which they differ.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode

from specloop.compat.torch import is_scaled_matmul
from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY
from specloop.engine.step import Scorer
from specloop.target import Block, ModelState, Target, TargetOutput
from specloop.target.quantization import is_quantized, is_quantized_tensor

_CHANNELS = 16  # of a quantised layer's output. One code that flips moves them all.
_LEAST_JUMP = 2e-5  # relative. With equal codes, an fp32 output follows its token's scale, which rounds by far less.
_HEADROOM = 3  # on `Target.rounding_bound`, since a router's softmax widens an error

# (which call, its scores [T, ..., experts], the experts that it chose [T, ..., k]) -> the experts to use
OnRoute = Callable[[Hashable, Tensor, Tensor], Tensor]
# (which layer, some channels of its output [T, c])
OnOutput = Callable[[Hashable, Tensor], None]


class Choices(NamedTuple):
    """One token's routes and quantised outputs, side by side in `values`."""

    values: Tensor
    places: Mapping[Hashable, slice]


class _Watch(TorchFunctionMode):
    """One pass over `tokens` flat tokens. Routers choose by `topk`, in every family but a few."""

    def __init__(self, tokens: int, on_route: OnRoute, on_output: OnOutput | None) -> None:
        super().__init__()
        self._tokens, self._on_route, self._on_output, self._routes = tokens, on_route, on_output, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk) and args:
            return self._route(args[0], result)
        if func is nn.functional.linear and len(args) > 1 and is_quantized_tensor(args[1]):
            self._note_output(id(args[1]), result)
        elif is_scaled_matmul(func):
            self._note_output(args[1].data_ptr(), result)
        return result

    def after_module(self, module: nn.Module, _inputs: object, output: object) -> None:
        """For a library whose layers have a `forward` of their own."""
        if hasattr(module, "in_features") and is_quantized(module) and isinstance(output, Tensor):
            self._note_output(id(module), output)

    def _route(self, scores: Tensor, result: Any) -> Any:
        chosen = result.indices
        if scores.shape[:-1] != chosen.shape[:-1] or self._tokens not in scores.shape[:-1][:2]:
            return result
        self._routes += 1
        by_token = (each.reshape(self._tokens, -1, each.shape[-1]) for each in (scores, chosen))
        experts = self._on_route(("route", self._routes), *by_token).view_as(chosen)
        return type(result)((scores.gather(-1, experts), experts))

    def _note_output(self, layer: int, output: Tensor) -> None:
        rows = output.reshape(-1, output.shape[-1])
        if self._on_output is not None and len(rows) == self._tokens:
            self._on_output(("output", layer), rows[:, :: max(rows.shape[1] // _CHANNELS, 1)].float())


@contextmanager
def _watching(target: Target, tokens: int, on_route: OnRoute, on_output: OnOutput) -> Iterator[None]:
    """A compiled layer would be compiled again, to other kernels, so it is not watched."""
    with ExitStack() as stack:
        if tokens and target.runner.kind != "compiled":
            watch = stack.enter_context(_Watch(tokens, on_route, on_output if target.rounds_activations else None))
            if target.rounds_activations:
                stack.enter_context(register_module_forward_hook(watch.after_module))
        yield


class _Node(NamedTuple):
    """A flat token of a pass. `lineage` has the tokens from its tree's root to itself, or a prompt's token alone."""

    slot: int
    position: int
    lineage: list[int]


def _nodes_of(block: Block) -> list[_Node | None]:
    """In the order of the flat pass. Padding is None, and only static shapes have any."""
    if block.packed is not None:
        columns = block.packed.rows.tolist(), block.packed.positions.tolist(), block.packed.tokens.tolist()
        tokens = zip(*columns, strict=True)
        return [None if token == EMPTY else _Node(slot, position, [token]) for slot, position, token in tokens]
    nodes: list[_Node | None] = []
    positions = (block.starts[:, None] + block.depths).tolist()
    visible = [] if block.is_text else block.visible.tolist()
    for row, line in enumerate(block.tokens.tolist()):
        for column, token in enumerate(line):
            if token != EMPTY:
                lineage = [token] if block.is_text else list(compress(line, visible[row][column]))
                nodes.append(_Node(block.first_row + row, positions[row][column], lineage))
            elif block.context is not None:
                nodes.append(None)
    return nodes


class ChoiceWitness:
    """Stands in for the target, through `scorer`. Every pass reads the device, so no graph can hold one."""

    def __init__(self, scorer: Scorer, target: Target) -> None:
        self._scorer, self._target = scorer, target
        self.vocab_size, self.eos_ids = scorer.vocab_size, scorer.eos_ids
        self.reads_packed_prompts = scorer.reads_packed_prompts
        self._kept = defaultdict[int, dict[int, Choices]](dict)
        self._pending: dict[int, list[tuple[_Node, Choices]]] = {}  # each stream's last pass

    def choices(self, stream: int, text: Sequence[int]) -> dict[int, Choices]:
        """By position, for a request that has come to this text. The nodes that left the text are dropped."""
        kept = self._kept[stream]
        for node, (values, places) in reversed(self._pending.pop(stream, [])):
            if list(text[node.position + 1 - len(node.lineage) : node.position + 1]) == node.lineage:
                kept[node.position] = Choices(values.clone(), places)
        return kept

    def new_state(self, sequences: Sequences, *, margin: int) -> ModelState:
        self._sequences = sequences
        return self._scorer.new_state(sequences, margin=margin)

    def forward(self, cache: ModelState, blocks: Sequence[Block], taps: Sequence[int] = ()) -> list[TargetOutput]:
        streams = self._sequences.params.stream.tolist()
        nodes = [node for block in blocks for node in _nodes_of(block)]
        noted: dict[Hashable, Tensor] = {}

        def note_route(call: Hashable, _scores: Tensor, experts: Tensor) -> Tensor:
            noted[call] = experts.flatten(1).float()
            return experts

        with _watching(self._target, len(nodes), note_route, lambda layer, rows: noted.update({layer: rows.clone()})):
            outputs = self._scorer.forward(cache, blocks, taps)
        if not noted:
            return outputs
        for slot in {node.slot for node in nodes if node}:
            self.choices(streams[slot], self._sequences.history(slot))
        bounds = pairwise(accumulate((each.shape[1] for each in noted.values()), initial=0))
        places = {key: slice(*span) for key, span in zip(noted, bounds, strict=True)}
        for node, values in zip(nodes, torch.cat(list(noted.values()), dim=1).cpu(), strict=True):
            if node:
                self._pending.setdefault(streams[node.slot], []).append((node, Choices(values, places)))
        return outputs


class Follower:
    """Stands in for the target in plain passes over one text, given that text's `choices` by position.

    rerouted  the positions at which it took the noted route in place of its own.
    jumped    those at which a quantised layer's output lies further from the noted one than equal codes allow.
    """

    def __init__(self, target: Target, choices: Mapping[int, Choices]) -> None:
        self._target, self._choices = target, choices
        self.rerouted, self.jumped = set[int](), set[int]()
        self._positions = range(0)
        self._has_routes, self._first_tie = False, math.inf

    def may_flip_by(self, position: int) -> bool:
        """Whether a run that nobody watched could have made another choice, here or earlier in the text."""
        return self._target.rounds_activations or not self._has_routes or self._first_tie <= position

    def forward(self, cache: ModelState, blocks: Sequence[Block]) -> list[TargetOutput]:
        (block,) = blocks
        start = int(block.starts[0])
        self._positions = range(start, start + block.tokens.shape[1])
        with _watching(self._target, len(self._positions), self._follow, self._compare):
            return self._target.forward(cache, blocks)

    def _follow(self, call: Hashable, scores: Tensor, experts: Tensor) -> Tensor:
        self._has_routes = True
        scores, count = scores.double(), experts.shape[2]
        slack = _HEADROOM * self._target.rounding_bound * scores.nan_to_num(0, 0, 0).abs().amax(2)
        if count < scores.shape[2]:
            ranked = scores.topk(count + 1).values
            ties = self._where((ranked[..., -2] - ranked[..., -1] <= slack).any(1))
            self._first_tie = min([self._first_tie, *ties])
        noted = self._noted(call, experts.flatten(1).float()).long().view_as(experts)
        differs = (noted.sort().values != experts.sort().values).any(2)
        lost = (scores.gather(2, experts) - scores.gather(2, noted)).sum(2)
        follows = differs & (lost <= slack)
        self.rerouted.update(self._where(follows.any(1)))
        return torch.where(follows[..., None], noted, experts)

    def _compare(self, layer: Hashable, output: Tensor) -> None:
        least = max(torch.finfo(self._target.dtype).eps, _LEAST_JUMP)
        distance = (self._noted(layer, output) - output).norm(dim=1)
        self.jumped.update(self._where(distance > least * output.norm(dim=1)))

    def _noted(self, key: Hashable, own: Tensor) -> Tensor:
        """[T, c]: what was noted at this pass's positions, and its `own` where nothing was."""
        rows = own.to("cpu", copy=True)
        for index, position in enumerate(self._positions):
            if (choices := self._choices.get(position)) and key in choices.places:
                rows[index] = choices.values[choices.places[key]]
        return rows.to(own.device)

    def _where(self, mask: Tensor) -> list[int]:
        return list(compress(self._positions, mask.tolist()))
