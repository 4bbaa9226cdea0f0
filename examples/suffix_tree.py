"""Draft what most often followed the text's suffix before, after SuffixDecoding (Oliaro et al.).

python -m specloop.train_eval drafter=user drafter._target_=examples/suffix_tree.py:SuffixTree tree=dynamic

The `tree` gives only limits: nodes, depth, and children of one node. The counts choose the shape at each step.
"""

import heapq

import specloop


class Node(dict[int, "Node"]):
    """An n-gram: how often it occurred, and its extensions by one token."""

    count = 0


class Suffixes:
    """Every n-gram of up to `height` tokens in a text. `endings[n]` is the node of its last n tokens."""

    def __init__(self, height: int) -> None:
        self.height, self.length, self.endings = height, 0, [Node()]

    def read(self, text: list[int]) -> None:
        for token in text[self.length :]:
            self.endings[1:] = [node.setdefault(token, Node()) for node in self.endings[: self.height]]
            for node in self.endings[1:]:
                node.count += 1
        self.length = len(text)


def likeliest(match: Node, size: int, depth: int, width: int) -> tuple[float, list[tuple[int, int]]]:
    """The `size` likeliest continuations as (token, parent), and before them the sum of their frequencies."""
    total, tree = 0.0, list[tuple[int, int]]()
    frontier: list[tuple[float, int, int, int, Node]] = []
    node, chance, level = match, 1.0, 0
    while len(tree) < size:
        if level < depth:
            followed = sum(child.count for child in node.values())
            for token, child in heapq.nlargest(width, node.items(), key=lambda item: item[1].count):
                heapq.heappush(frontier, (-chance * child.count / followed, level + 1, len(tree), token, child))
        if not frontier:
            break
        negated, level, parent, token, node = heapq.heappop(frontier)
        chance, total = -negated, total - negated
        tree.append((token, parent))
    return total, tree


class SuffixTree(specloop.Drafter):
    """Tries each suffix of up to `max_match` tokens, and proposes the tree that promises the most accepted tokens.

    A match of n tokens may spend `nodes_per_match` * n nodes, so that weak evidence costs the target little.
    """

    on_host = True
    remembers = False  # no request sees another's text, so a replay may batch them freely

    def __init__(self, *, max_match: int = 8, nodes_per_match: int = 2) -> None:
        if not all(type(value) is int and value > 0 for value in (max_match, nodes_per_match)):
            raise specloop.SpecloopError("drafter.max_match and drafter.nodes_per_match must be positive integers")
        self.max_match, self.nodes_per_match = max_match, nodes_per_match

    def allocate(self, sequences: specloop.Sequences, shape: specloop.TreeShape) -> None:
        self.texts = [Suffixes(self.max_match + shape.depth) for _ in range(len(sequences))]

    def start_request(self, sequences: specloop.Sequences, row: int) -> None:
        self.texts[row] = Suffixes(self.texts[row].height)

    def propose(self, sequences: specloop.Sequences, budget: specloop.Budget) -> specloop.DraftTree:
        shape, trees = budget.shape, []
        for row, (root, depth) in enumerate(zip(sequences.roots.tolist(), budget.depth.tolist(), strict=True)):
            candidates = [(0.0, list[tuple[int, int]]())]
            if depth:
                self.texts[row].read(sequences.history(row))
                for length, match in enumerate(self.texts[row].endings[1 : self.max_match + 1], start=1):
                    size = min(self.nodes_per_match * length, shape.nodes - 1)
                    candidates.append(likeliest(match, size, depth, shape.width))
            _, best = max(reversed(candidates), key=lambda candidate: candidate[0])  # a tie goes to the longer match
            trees.append([(root, -1), *best])
        padded = [tree + [(-1, -1)] * (max(map(len, trees)) - len(tree)) for tree in trees]
        return specloop.DraftTree(*sequences.tokens.new_tensor(padded).permute(2, 0, 1).contiguous())
