"""Packs many short texts into a few rows, without padding and without repeating shared prefixes.

The text encoder is causal, so texts with a common prefix have the same activations on that prefix. Each row is
therefore a trie in depth-first order, in which a token attends to its ancestors. Rows have a bounded length, so the
cost is linear in the number of texts. They are also independent, so they can be encoded in chunks.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from coopkit.clip.shards import process_count

Tokens = Sequence[int]  # token ids; ~m (a negative number) stands for learned context vector m


@dataclass(frozen=True)
class PackedText:
    """C texts in R rows of L tokens."""

    shared: int  # the length of the prefix that all texts, and so all rows, share
    tokens: Tensor  # [R, L]
    positions: Tensor  # [R, L]
    subtree_ends: Tensor  # [R, L]: token i attends to token j if j <= i < subtree_ends[j]
    end_tokens: Tensor  # [R, Q]: where the texts of each row end
    order: Tensor  # [C]: each text's index in the flattened `end_tokens`
    paths: Tensor  # [C, longest]: the indices of each text's tokens in the flattened `tokens`; -1 is padding

    def __len__(self) -> int:
        return len(self.order)

    def visible(self, rows: Tensor | slice) -> Tensor:
        """Return the boolean attention mask [rows, L, L]."""
        index = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        return (index <= index[:, None]) & (index[:, None] < self.subtree_ends[rows, None])

    def places_in(self, whole: "PackedText", texts: Tensor) -> Tensor:
        """Return each token's index [R, L] in the flattened rows of `whole`, of which these are the subset `texts`."""
        places = self.tokens.new_zeros(self.tokens.numel() + 1)  # the extra slot absorbs the padding index -1
        places[self.paths] = whole.paths[texts, : self.paths.shape[1]]
        return places[:-1].view_as(self.tokens)


def pack(texts: Sequence[Tokens], device: torch.device) -> PackedText:
    ranked = sorted(range(len(texts)), key=lambda i: tuple(texts[i]))
    lengths = [len(texts[i]) for i in ranked]
    common = [0, *(_common_length(texts[a], texts[b]) for a, b in pairwise(ranked))]
    shared = min(common[1:], default=lengths[0])
    rows = _even_rows(lengths, common, shared)
    row_length = max(lengths[row[0]] + sum(lengths[n] - common[n] for n in row[1:]) for row in rows)
    per_row, longest = max(map(len, rows)), max(lengths)

    tokens, positions, ends, end_tokens = ([[0] * size for _ in rows] for size in (*[row_length] * 3, per_row))
    order = [0] * len(texts)
    paths: list[list[int]] = [[]] * len(texts)
    for r, row in enumerate(rows):
        path: list[int] = []
        used = 0
        ends[r] = list(range(1, row_length + 1))  # padding attends to itself
        for q, n in enumerate(row):
            text = ranked[n]
            del path[common[n] :]
            for position in range(len(path), lengths[n]):
                tokens[r][used], positions[r][used] = texts[text][position], position
                path.append(used)
                used += 1
            for place in path:
                ends[r][place] = used
            end_tokens[r][q] = path[-1]
            order[text] = r * per_row + q
            paths[text] = [r * row_length + place for place in path] + [-1] * (longest - len(path))
    tensors = [torch.tensor(t, device=device) for t in (tokens, positions, ends, end_tokens, order, paths)]
    return PackedText(shared, *tensors)


def _common_length(a: Tokens, b: Tokens) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _even_rows(lengths: list[int], common: list[int], shared: int) -> list[range]:
    """Use as few rows as the length limit allows, and then make them as short as possible."""

    def fill(limit: int) -> list[range]:
        starts, used = [0], 0
        for n, length in enumerate(lengths):
            used += length - common[n]
            if used > limit and n:
                starts.append(n)
                used = length
        return [range(a, b) for a, b in pairwise([*starts, len(lengths)])]

    # Each row repeats the shared prefix, which favours long rows. Attention is quadratic, which favours short ones.
    limit = max(min(max(96, 24 * shared), 256), *lengths)
    count = -(-len(fill(limit)) // process_count()) * process_count()  # the same number of rows for each process
    return fill(bisect_left(range(limit), True, lo=max(lengths), key=lambda shorter: len(fill(shorter)) <= count))
