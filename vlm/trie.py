"""The candidates as a tree of tokens, and the searches that run in it."""

from collections.abc import Callable, Sequence

Node = tuple[int, ...]  # the tokens from the root down
ROOT: Node = ()


class Trie:
    """Every label ends with the token `end`, so a label that is a prefix of another competes with its continuation.

    `record` stores the model's next-token distribution at an inner node.
    """

    def __init__(self, labels: Sequence[Sequence[int]], end: int) -> None:
        if not labels:
            raise ValueError("A trie needs at least one label.")
        self.leaves: list[Node] = [(*label, end) for label in labels]
        self.children: dict[Node, list[int]] = {}  # inner nodes, each after its parent
        for leaf in self.leaves:
            for depth, token in enumerate(leaf):
                siblings = self.children.setdefault(leaf[:depth], [])
                if token not in siblings:
                    siblings.append(token)
        self.log_prob: dict[Node, float] = {}  # of a node's last token, over the whole vocabulary
        self.likeliest: dict[Node, int] = {}  # the most likely next token, which need not be in the trie

    def record(self, node: Node, likeliest: int, child_log_probs: Sequence[float]) -> None:
        self.likeliest[node] = likeliest
        for token, log_prob in zip(self.children[node], child_log_probs, strict=True):
            self.log_prob[(*node, token)] = log_prob

    @property
    def complete(self) -> bool:
        return len(self.likeliest) == len(self.children)

    def greedy(self) -> Node:
        """Return the tokens of free greedy decoding, up to the first that leads to no recorded node."""
        node = ROOT
        while node in self.likeliest:
            node = (*node, self.likeliest[node])
        return node

    def likelihoods(self, with_end: bool = True) -> list[float]:
        """Return each label's log-likelihood, with or without its end token."""
        paths = self.leaves if with_end else [leaf[:-1] for leaf in self.leaves]
        return [sum(self.log_prob[path[: depth + 1]] for depth in range(len(path))) for path in paths]

    def beam_search(self, width: int, read: Callable[[list[Node]], None]) -> int:
        """Return the index of the best label, with no length penalty. `read` must record the nodes that are missing.

        As in transformers, a label may end only while it is among the `width` best continuations.
        """
        beams, best, best_score = {ROOT: 0.0}, ROOT, -float("inf")
        while beams and max(beams.values()) > best_score:
            if missing := [node for node in beams if node not in self.likeliest]:
                read(missing)
            scores = {
                (*node, token): score + self.log_prob[(*node, token)]
                for node, score in beams.items()
                for token in self.children[node]
            }
            beams = {}
            for rank, node in enumerate(sorted(scores, key=scores.__getitem__, reverse=True)):
                if node in self.children:
                    if len(beams) < width:
                        beams[node] = scores[node]
                elif rank < width and scores[node] > best_score:
                    best, best_score = node, scores[node]
        return self.leaves.index(best)
