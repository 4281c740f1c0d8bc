"""Runs a model over a batch of prompts and their tries, and computes each image and prompt only once.

Shapes: B prompts, L prompt length, N trie nodes, V vocabulary.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from coopkit.utils.errors import ModelError
from coopkit.vlm.chat import Chat, Inputs, pad
from coopkit.vlm.trie import ROOT, Node, Trie

ROWS = 16  # labels that are scored at once without a tree mask; each needs a copy of the prompt's key-value cache


def takes_tree_mask(config: Any, inputs: Inputs) -> bool:
    """Return whether a tree-shaped attention mask can replace the model's own.

    Linear attention ignores it and would mix the branches. Sliding windows, and image tokens that see ahead
    (marked by `token_type_ids`), would be lost under it.
    """
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None)
    plain = set(kinds) == {"full_attention"} if kinds else not getattr(text, "sliding_window", None)
    return plain and "token_type_ids" not in inputs and text._attn_implementation in ("sdpa", "eager")


class Reading:
    """Holds the key-value cache of a batch of prompts, and records the next-token distributions in their tries.

    Where the model takes a tree mask, each trie is laid out after its prompt and one pass fills it completely.
    Elsewhere that pass gives the root alone, and `read` gets other nodes from the prompt's cache.
    """

    def __init__(self, model: Any, chat: Chat, inputs: Inputs, tries: Sequence[Trie]) -> None:
        self.model, self.chat, self.tries = model, chat, tries
        self.seen = inputs["attention_mask"].bool()  # [B, L]
        positions = self._prompt_positions(inputs)  # [B, L], or [3, B, L] for Qwen
        self.next_position = positions.amax(-1).view(-1, len(tries)).amax(0) + 1  # [B]
        self.axes = positions.shape[:-2]

        one_pass = takes_tree_mask(model.config, inputs)
        self.laid = [list(trie.children)[1:] if one_pass else [] for trie in tries]
        if any(self.laid):
            depths = pad([[len(node) - 1 for node in nodes] for nodes in self.laid])
            positions = torch.cat([positions, self._positions(range(len(tries)), depths)], dim=-1)
            inputs = chat.extend(inputs, [[node[-1] for node in nodes] for nodes in self.laid])
            inputs["attention_mask"] = self._tree_mask()
        output = model(**inputs, position_ids=positions, use_cache=True, logits_to_keep=1 + self._width)
        # A model takes its cache back under the name that it gives it, which differs between versions of transformers.
        self.cache_name, self.cache = next(item for item in output.items() if isinstance(item[1], Cache))
        for trie, nodes, logits in zip(tries, self.laid, output.logits, strict=True):
            self._record(trie, [ROOT, *nodes], logits)

    def read(self, row: int, nodes: Sequence[Node] | None = None) -> None:
        """Record `nodes` of one trie, or all of them. A small trie is always read whole, in one batch."""
        trie = self.tries[row]
        if nodes is None or len(trie.leaves) <= ROWS:
            nodes = [leaf[:-1] for leaf in trie.leaves]
        nodes = [node for node in nodes if node not in trie.likeliest]
        for start in range(0, len(nodes), ROWS):
            paths = nodes[start : start + ROWS]
            rows, tokens = [row] * len(paths), pad(paths, self.chat.end)  # padding comes last, so no path sees it
            seen = torch.cat([self.seen[rows], self.seen.new_ones(tokens.shape)], dim=1)
            positions = self._positions(rows, torch.arange(tokens.shape[1]))
            for path, logits in zip(paths, self._step(self._fork(rows), tokens, seen, positions), strict=True):
                self._record(trie, [path[: depth + 1] for depth in range(len(path))], logits)

    def generate(self, stops: Collection[int], max_tokens: int) -> list[str]:
        """Return the free greedy answers. The model runs again only from the point where an answer leaves its trie.

        Call this before `read`, whose nodes are not in the cache.
        """
        answers = [list(trie.greedy()[:max_tokens]) for trie in self.tries]

        def unfinished(row: int) -> bool:
            return answers[row][-1] not in stops and len(answers[row]) < max_tokens

        if rows := [row for row in range(len(answers)) if unfinished(row)]:
            branches = torch.stack([self._branch(row, tuple(answers[row])) for row in rows])
            cache, seen = self._fork(rows), torch.cat([self.seen[rows], branches.to(self.seen)], dim=1)
            while rows:
                seen = torch.cat([seen, seen.new_ones(len(rows), 1)], dim=1)
                tokens = torch.tensor([answers[row][-1:] for row in rows])
                positions = self._positions(rows, torch.tensor([[len(answers[row]) - 1] for row in rows]))
                logits = self._checked(self._step(cache, tokens, seen, positions)[:, -1])
                for row, token in zip(rows, logits.argmax(-1).tolist(), strict=True):
                    answers[row].append(token)
                going = [index for index, row in enumerate(rows) if unfinished(row)]
                if 0 < len(going) < len(rows):
                    cache.reorder_cache(torch.tensor(going))
                rows, seen = [rows[index] for index in going], seen[going]
        return [self.chat.decode([token for token in answer if token not in stops]).strip() for answer in answers]

    @property
    def _width(self) -> int:
        return max(map(len, self.laid))

    def _prompt_positions(self, inputs: Inputs) -> Tensor:
        # Left to itself, Qwen would derive positions from the offsets of its previous call.
        if rope_index := getattr(self.model.base_model, "get_rope_index", None):
            return rope_index(**inputs)[0]
        return (self.seen.cumsum(-1) - 1).clamp(min=0)

    def _positions(self, rows: Sequence[int], offsets: Tensor) -> Tensor:
        """Return the position ids of the tokens that are `offsets` places into the answers of `rows`."""
        positions = self.next_position[list(rows), None] + offsets.to(self.next_position)
        return positions.expand(*self.axes, -1, -1)

    def _branch(self, row: int, node: Node) -> Tensor:
        """Return a mask [N] of the appended nodes that are on the path from the root to `node`."""
        on_way = [node[: len(other)] == other for other in self.laid[row]]
        return torch.tensor(on_way + [False] * (self._width - len(on_way)), dtype=torch.bool)

    def _tree_mask(self) -> Tensor:
        """Return an additive mask [B, 1, L + N, L + N], in which a node sees the prompt, its ancestors and itself."""
        batch, length = self.seen.shape
        tree = torch.eye(self._width, dtype=torch.bool).repeat(batch, 1, 1)
        for row, nodes in enumerate(self.laid):
            place = {node: index for index, node in enumerate(nodes)}
            for node, index in place.items():
                if len(node) > 1:
                    tree[row, index] |= tree[row, place[node[:-1]]]
        visible = self.seen.new_ones(batch, length + self._width, length + self._width).tril_()
        visible[:, :, :length] &= self.seen[:, None]
        visible[:, length:, length:] = tree
        visible.diagonal(dim1=1, dim2=2).fill_(True)  # a row that attends to nothing could become NaN
        mask = torch.zeros_like(visible, dtype=self.model.dtype)
        return mask.masked_fill_(~visible, torch.finfo(mask.dtype).min)[:, None]

    def _fork(self, rows: list[int]) -> Any:
        cache = copy.deepcopy(self.cache)
        cache.reorder_cache(torch.tensor(rows))
        return cache

    def _step(self, cache: Any, tokens: Tensor, seen: Tensor, positions: Tensor) -> Tensor:
        inputs = {"input_ids": tokens.to(seen.device), "attention_mask": seen.long(), self.cache_name: cache}
        return self.model(**inputs, position_ids=positions, use_cache=True).logits

    def _record(self, trie: Trie, nodes: Sequence[Node], logits: Tensor) -> None:
        """`logits` is [N or more, V]. Only a few numbers for each node are copied from the device."""
        logits = self._checked(logits[: len(nodes)])
        totals = torch.cat([part.float().logsumexp(-1) for part in logits.split(256)])
        children = pad([trie.children[node] for node in nodes]).to(logits.device)
        log_probs = (logits.gather(1, children).float() - totals[:, None]).tolist()
        for node, likeliest, row in zip(nodes, logits.argmax(-1).tolist(), log_probs, strict=True):
            trie.record(node, likeliest, row[: len(trie.children[node])])

    def _checked(self, logits: Tensor) -> Tensor:
        if not torch.stack(logits.aminmax()).isfinite().all():
            raise ModelError("The generator's scores are not finite. Use PRECISION bf16 or fp32.")
        return logits
