"""TfIdfVectorizer: follows a trie of n-grams from every position at once."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..base import check_choice, op
from ..ml.tables import (
    Strings,
    Tabled,
    as_rows,
    check_length,
    floats,
    ints,
    is_known,
    only_one,
    pick,
    search,
    search_strings,
)

_DEAD, _ROOT = 0, 1


@op
class TfIdfVectorizer(Tabled):
    """`weights` runs parallel to the pool's n-grams, not to the output's columns."""

    max_gram_length: int
    max_skip_count: int
    min_gram_length: int
    mode: str
    ngram_counts: tuple[int, ...]
    ngram_indexes: tuple[int, ...]
    pool_int64s: tuple[int, ...] | None = None
    pool_strings: tuple[str, ...] | None = None
    weights: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, "TF", "IDF", "TFIDF")
        if not 1 <= self.min_gram_length <= self.max_gram_length or self.max_skip_count < 0:
            raise ValueError("the n-gram lengths or max_skip_count are out of range")
        if min(self.ngram_indexes, default=-1) < 0:
            raise ValueError("ngram_indexes must be given, and not negative")
        pool = only_one(pool_int64s=self.pool_int64s, pool_strings=self.pool_strings)
        self.place()
        self.width = max(self.ngram_indexes) + 1
        self.longest = min(self.max_gram_length, len(self.ngram_counts))
        self.token_ids = {token: id for id, token in enumerate(sorted(set(pool)))}
        self.radix = len(self.token_ids) + 1  # The last id is for unknown tokens.
        if not self.pool_strings:
            self.keep(tokens=ints(list(self.token_ids)))
        self._keep_trie(list(self._ngrams(pool)))

    def _ngrams(self, pool: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
        ends = (*self.ngram_counts[1:], len(pool))
        for length, (start, end) in enumerate(zip(self.ngram_counts, ends, strict=True), 1):
            if not 0 <= start <= end <= len(pool) or (end - start) % length:
                raise ValueError("ngram_counts does not divide the pool into whole n-grams")
            yield from (pool[at : at + length] for at in range(start, end, length))

    def _keep_trie(self, ngrams: list[tuple[Any, ...]]) -> None:
        check_length("ngram_indexes", self.ngram_indexes, len(ngrams))
        check_length("weights", self.weights, 0, len(ngrams))
        edges: dict[int, int] = {}
        counted: dict[int, int] = {}
        for position, ngram in enumerate(ngrams):
            if self.min_gram_length <= len(ngram) <= self.max_gram_length:
                state = _ROOT
                for token in ngram:
                    edge = state * self.radix + self.token_ids[token]
                    state = edges.setdefault(edge, len(edges) + 2)
                if counted.setdefault(state, position) != position:
                    raise ValueError(f"the pool holds the n-gram {ngram!r} twice")
        # A state that ends no n-gram counts towards a spare column.
        positions = ints([counted.get(state, len(ngrams)) for state in range(len(edges) + 2)])
        weights = self.weights if self.weights and self.mode != "TF" else (1,) * len(ngrams)
        keys = sorted(edges)
        self.keep(
            edges=ints(keys),
            following=ints([*(edges[key] for key in keys), _DEAD]),
            columns=ints((*self.ngram_indexes, self.width))[positions],
            weights=floats((*weights, 0))[positions],
        )

    def forward(self, X: Tensor | Strings) -> Tensor:
        if isinstance(X, Tensor) == bool(self.pool_strings):
            raise TypeError("the input and the pool must both hold strings, or both integers")
        if isinstance(X, Tensor):
            ids = search(self.table("tokens"), X.long())
        else:
            ids = search_strings(self.token_ids, X, self.radix - 1, self.anchor)
        states = torch.cat(list(self._states(as_rows(ids))), 1)
        columns, weights = pick(self.table("columns"), states), pick(self.table("weights"), states)
        zeros = weights.new_zeros(states.shape[0], self.width + 1)
        reduce = "amax" if self.mode == "IDF" else "sum"
        scores = zeros.scatter_reduce(1, columns, weights, reduce, include_self=False)[:, :-1]
        return (scores if X.ndim == 2 else scores[0]).to(self.made_dtype).contiguous()

    def _states(self, ids: Tensor) -> Iterator[Tensor]:
        """For each length and stride, where the n-gram that starts at each position leads."""
        unigrams = self._follow(torch.full_like(ids, _ROOT), ids)
        yield unigrams
        for stride in range(1, self.max_skip_count + 2):
            if self.longest == 1 or is_known(stride >= ids.shape[1]):
                return
            states, ahead = unigrams, ids
            for _ in range(1, self.longest):
                ahead = functional.pad(ahead, (0, stride), value=self.radix - 1)[:, stride:]
                states = self._follow(states, ahead)
                yield states

    def _follow(self, states: Tensor, ids: Tensor) -> Tensor:
        edge = search(self.table("edges"), states * self.radix + ids)
        return pick(self.table("following"), edge)
