"""The drafter, the verifier and the policy as each rank sees them. The leader runs them; the rest learn the answers.

A hook is answered even if it returns nothing, so that its error is raised on all ranks at the same point. The hooks
that clean up are the exception: they also run when the other ranks are gone, or are somewhere else.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, Expand, TreeShape
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters import Drafter
from specloop.drafters.ranking import rank_together
from specloop.engine import policies, validation
from specloop.engine.policies import Policy, StepReport
from specloop.parallel.replica import Replica
from specloop.rollouts.replay_guards import may_remember
from specloop.target import Target
from specloop.verifiers import Verifier


class Relay:
    """`part` is the real one on the leader, and None elsewhere."""

    _role: str
    _declared: tuple[str, ...]

    def __init__(self, part: Any, replica: Replica, vocab_size: int) -> None:
        self.part: Any = part if replica.leads else None
        self._name: str = part.name
        self._replica, self._vocab_size = replica, vocab_size
        self._unreported: Exception | None = None

    @property
    def name(self) -> str:
        return self._name

    def synchronise(self) -> None:
        """Learn what the part declares, which attaching it or loading a checkpoint may change."""
        declared = self.decide(lambda: {name: getattr(self.part, name) for name in self._declared})
        for name, value in declared.items():
            setattr(self, name, value)

    def decide(self, work: Callable[[], Any]) -> Any:
        def report_or_work() -> Any:
            error, self._unreported = self._unreported, None
            if error:
                raise error
            return work()

        return self._replica.decide(f"{self._role} {self.name}", report_or_work)


def _answered(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A method that calls the part's own `hook` on the leader, and gives every rank its error."""

    def call(relay: Relay, *arguments: object) -> None:
        def work() -> None:
            getattr(relay.part, hook.__name__)(*arguments)

        relay.decide(work)

    return call


def _unanswered(hook: Callable[..., Any]) -> Callable[..., None]:
    """A method that calls the part's own `hook` on the leader, and tells no other rank."""

    def call(relay: Relay) -> None:
        if relay.part is not None:
            getattr(relay.part, hook.__name__)()

    return call


class RelayedDrafter(Relay, Drafter):
    _role = "drafter"
    _declared = ("taps", "context_limit", "backlog", "reads_logits", "trained_prompts", "draftable_tokens", "findings")
    on_host = True
    trained_prompts: frozenset[str] = frozenset()
    draftable_tokens: frozenset[int] | None = None

    warm_up = _answered(Drafter.warm_up)
    wake = _answered(Drafter.wake)
    allocate = _answered(Drafter.allocate)
    start_request = _answered(Drafter.start_request)
    observe_prompt = _answered(Drafter.observe_prompt)
    catch_up = _answered(Drafter.catch_up)
    forget_requests = _answered(Drafter.forget_requests)
    observe = _answered(Drafter.observe)
    release_graphs = _unanswered(Drafter.release_graphs)
    sleep = _unanswered(Drafter.sleep)
    close = _unanswered(Drafter.close)

    def synchronise(self) -> None:
        super().synchronise()
        self.remembers = self.decide(lambda: may_remember(self.part))
        self.guided_decoder = getattr(self.part, "guided_decoder", None)

    def attach(self, target: Target, shape: TreeShape) -> None:
        if self.decide(lambda: self.part.ranks_tokens):
            rank_together(target)  # its passes need every rank
        _answered(Drafter.attach)(self, target, shape)

    def default_depth(self, target: Target) -> int | None:
        return self.decide(lambda: self.part.default_depth(target))

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        """Relay the leader's draft. Its logits stay on the leader, so only the leader validates and verifies them."""
        own: list[DraftTree] = []

        def work() -> list[Any]:
            roots, size = sequences.roots, self._vocab_size
            own.append(tree := validation.check_layout(self.part.propose(sequences, budget), roots, size, self.name))
            tokens, parents = tree.tokens.tolist(), tree.parents.tolist()
            if flaws := validation.flawed_nodes(tree, roots, size).nonzero().tolist():
                row, node = flaws[0]
                raise validation.describe_flaw(tokens[row], parents[row], row, node, size, self.name)
            return [tokens, parents]

        tokens, parents = self.decide(work)
        return own[0] if own else DraftTree(sequences.tokens.new_tensor(tokens), sequences.tokens.new_tensor(parents))

    def end_request(self, sequences: Sequences, row: int) -> None:
        """An error here goes out with the drafter's next answer."""
        if self.part is not None:
            try:
                self.part.end_request(sequences, row)
            except Exception as error:
                self._unreported = self._unreported or error


class RelayedVerifier(Relay, Verifier):
    _role, _declared = "verifier", ("lossless", "identical", "wants")
    on_host = True

    attach = _answered(Verifier.attach)
    check_sampling = _answered(Verifier.check_sampling)

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        def work() -> list[Any]:
            result = self.part(logits, tree, sequences, depths)
            verdict = validation.check_verdict(result, tree, self._vocab_size, self.name, sequences.static)
            return [field.tolist() for field in verdict]

        return Verdict(*map(tree.tokens.new_tensor, self.decide(work)))


class _Outline(TreeShape):
    """The sizes of a shape, which is all that a follower needs."""

    def __init__(self, shape: TreeShape) -> None:
        self.nodes, self.depth, self.width = shape.nodes, shape.depth, shape.width
        self.scratch_nodes, self.pruned = shape.scratch_nodes, shape.pruned

    def grow(self, sequences: Sequences, expand: Expand) -> DraftTree:
        raise NotImplementedError("only the leader drafts")


class RelayedPolicy(Policy):
    """A policy may go by a clock, so the leader's choice is every rank's."""

    def __init__(self, part: Policy, replica: Replica) -> None:
        self.part, self.timed = part, part.timed
        self._decide = partial(replica.decide, "the policy")

    @staticmethod
    def of(part: Policy, replica: Replica) -> "RelayedPolicy":
        allots, prunes = replica.decide("the policy", lambda: (policies.allots(part), policies.prunes(part)))
        if prunes:
            return _PruningPolicy(part, replica)
        if allots:
            return _AllottingPolicy(part, replica)
        return RelayedPolicy(part, replica)

    def attach(self, shape: TreeShape) -> None:
        self.shape = shape
        self.part.attach(shape)

    def choose(self, batch_size: int) -> TreeShape | None:
        own: list[TreeShape | None] = []

        def work() -> TreeShape | None:
            own.append(shape := policies.choose_shape(self.part, batch_size, self.shape))
            return shape and _Outline(shape)

        outline = self._decide(work)
        return own[0] if own else outline

    def observe(self, report: StepReport) -> None:
        self._decide(partial(policies.report_step, self.part, report))


class _AllottingPolicy(RelayedPolicy):
    def allot(self, sequences: Sequences, budget: Budget) -> Budget:
        def work() -> list[Any]:
            found = policies.allot(self.part, sequences, budget)
            return [None if each is None else each.cpu() for each in (found.depth, found.nodes, found.floor)]

        depth, nodes, floor = (None if each is None else each.to(budget.depth.device) for each in self._decide(work))
        return replace(budget, depth=depth, nodes=nodes, floor=floor)  # type: ignore[arg-type]


class _PruningPolicy(_AllottingPolicy):
    def prune_tree(self, sequences: Sequences, tree: DraftTree) -> Tensor:
        return self._decide(lambda: policies.prune(self.part, sequences, tree).cpu()).to(tree.tokens.device)

    def observe_tree(self, sequences: Sequences, verdict: Verdict) -> None:
        self._decide(partial(policies.report_tree, self.part, sequences, verdict))
