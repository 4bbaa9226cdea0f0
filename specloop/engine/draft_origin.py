"""Whether a rule that divides by q can trust it. The rule's proof holds only for true samples of q."""

from specloop.core.tree import DraftTree
from specloop.engine.parts import Parts
from specloop.engine.policies import prunes
from specloop.engine.user_parts import runs_user_code
from specloop.findings import Finding

UNPROVEN_DRAFTS = "unproven_drafts"


class DraftOrigin:
    """finding  says whose code the drafts' distribution rests on, once a step has had such drafts."""

    def __init__(self, parts: Parts) -> None:
        drafter, shape, verifier, policy = parts.drafter, parts.tree, parts.verifier, parts.policy
        self.finding: Finding | None = None
        self._verifier = verifier
        self._matters = bool(verifier.lossless) and not verifier.identical
        self._drafter = f"drafter {drafter.name}" if drafter is not None and runs_user_code(drafter) else None
        self._gave_q = self._kept_back = False
        self._selector = None  # a part that may keep or drop a sample by its value
        if runs_user_code(shape):
            self._selector = f"tree {type(shape).__name__}"
        if policy is not None and prunes(policy) and runs_user_code(policy):
            self._selector = f"policy {type(policy).__name__}"

    def inspect(self, tree: DraftTree, draws: int) -> None:
        """`tree` is as the drafter returned it, for requests that sample. It had `draft_tree` sample `draws` trees."""
        if not self._matters or self.finding is not None:
            return
        # Drafts with no q are exact however they were chosen. But a drafter that gives q must give every draw.
        self._gave_q |= tree.proposal is not None
        self._kept_back |= draws > (tree.proposal is not None)
        if self._drafter is not None and self._gave_q and self._kept_back:
            self.finding = self._unproven(f"{self._drafter} returns only some of the trees that `draft_tree` draws")
        elif tree.proposal is None:
            return
        elif self._drafter is not None and not tree.proposal.certifies(tree.tokens, tree.parents):
            self.finding = self._unproven(f"{self._drafter} states a q that `draft_tree` did not draw them from")
        elif self._selector is not None:
            self.finding = self._unproven(f"{self._selector} chooses which of them are verified")

    def _unproven(self, cause: str) -> Finding:
        return Finding(
            UNPROVEN_DRAFTS,
            f"{self._verifier.name} is lossless only if the drafts are true samples of their q, and {cause}.",
        )
