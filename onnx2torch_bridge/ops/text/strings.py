"""Operators on strings, which are numpy arrays of str and stay on the host."""

from collections.abc import Iterator
from string import ascii_lowercase, ascii_uppercase

import numpy as np
import torch
from torch import Tensor

from .. import dtypes
from ..base import MICROSOFT, Op, Placed, check_choice, op
from ..ml.tables import Strings, only_one
from .regex_automaton import Automaton


def _padded(rows: list[list[str]], shape: tuple[int, ...], filler: str) -> Strings:
    """Lays a list for each element of `shape` along a new last axis."""
    width = max(map(len, rows), default=0)
    padded = [row + [filler] * (width - len(row)) for row in rows]
    return np.array(padded, object).reshape(*shape, width)


@op
class StringConcat(Op):
    def forward(self, X: Strings, Y: Strings) -> Strings:
        return np.asarray(X + Y, object)


@op
class StringSplit(Placed):
    """An empty string has no parts, with or without a delimiter."""

    delimiter: str | None = None
    maxsplit: int | None = None

    def __post_init__(self) -> None:
        self.place(dtypes.INT64)

    def forward(self, X: Strings) -> tuple[Strings, Tensor]:
        rows = [self._split(text) if text else [] for text in X.flat]
        counts = torch.tensor(list(map(len, rows)), dtype=torch.int64, device=self.anchor.device)
        return _padded(rows, X.shape, ""), counts.reshape(X.shape)

    def _split(self, text: str) -> list[str]:
        limit = -1 if self.maxsplit is None else self.maxsplit
        if self.delimiter:
            return text.split(self.delimiter, limit)
        return text.strip().split(None, limit)


@op
class RegexFullMatch(Placed):
    pattern: str | None = None

    def __post_init__(self) -> None:
        self.place(dtypes.BOOL)
        self.automaton = Automaton(self.pattern or "")

    def forward(self, X: Strings) -> Tensor:
        matches = [self.automaton.matches(text) for text in X.flat]
        return torch.tensor(matches, dtype=torch.bool, device=self.anchor.device).reshape(X.shape)


_ASCII_CASES = {
    "LOWER": str.maketrans(ascii_uppercase, ascii_lowercase),
    "UPPER": str.maketrans(ascii_lowercase, ascii_uppercase),
}
_DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
_TURKIC_CASES = {"LOWER": str.maketrans("I", _DOTLESS_I), "UPPER": str.maketrans("i", "İ")}


def _lower(character: str) -> str:
    return character.lower()[0]


def _upper(character: str) -> str:
    return next(c for c in (character.upper(), character.title(), character) if len(c) == 1)


@op
class StringNormalizer(Op):
    """Changes case a character at a time, as C does. The C locale changes only ASCII."""

    case_change_action: str = "NONE"
    is_case_sensitive: int = 0
    locale: str | None = None
    stopwords: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        check_choice("case_change_action", self.case_change_action, "NONE", "LOWER", "UPPER")
        language = (self.locale or "").replace("-", "_").partition("_")[0]
        self.is_turkic = language in ("tr", "az", "crh", "ku")
        self.stop_keys = frozenset(map(self._key, self.stopwords or ()))

    def forward(self, X: Strings) -> Strings:
        if X.ndim == 0 or X.shape[:-1] not in ((), (1,)):
            raise ValueError(f"the input must be [C] or [1, C], but is {list(X.shape)}")
        kept = [text for text in X.flat if not (self.stopwords and self._is_stopword(text))]
        changed = [self._recased(text, self.case_change_action) for text in kept]
        return np.array(changed or [""], object).reshape(*X.shape[:-1], -1)

    def _is_stopword(self, text: str) -> bool:
        return self._key(text) in self.stop_keys

    def _key(self, text: str) -> str:
        return text if self.is_case_sensitive else self._recased(text, "LOWER")

    def _recased(self, text: str, case: str) -> str:
        if case == "NONE":
            return text
        if self.is_turkic:
            text = text.translate(_TURKIC_CASES[case])
        if text.isascii() or self.locale in ("C", "POSIX"):
            return text.translate(_ASCII_CASES[case])
        return "".join(map(_lower if case == "LOWER" else _upper, text))


@op(domain=MICROSOFT)
class Tokenizer(Op):
    """Cuts at each of `separators` in turn, or keeps the longest matches of `tokenexp`."""

    mark: int
    mincharnum: int
    pad_value: str
    separators: tuple[str, ...] | None = None
    tokenexp: str | None = None

    def __post_init__(self) -> None:
        only_one(separators=self.separators or None, tokenexp=self.tokenexp or None)
        self.by_character = self.tokenexp == "." or self.separators == ("",)
        if self.mincharnum < 1 or (self.by_character and self.mincharnum > 1):
            raise ValueError("mincharnum must be positive, and 1 when tokens are characters")
        self.automata = [Automaton(each) for each in self.separators or [self.tokenexp or ""]]

    def forward(self, X: Strings) -> Strings:
        if X.ndim not in (1, 2):
            raise ValueError(f"the input must be [C] or [N, C], but is {list(X.shape)}")
        if not X.size:
            return X.copy()
        rows = [self._tokens(text) for text in X.flat]
        if self.mark and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        return _padded(rows, X.shape, self.pad_value)

    def _tokens(self, text: str) -> list[str]:
        if self.by_character:
            return list(text)
        if self.tokenexp:
            return list(self._matches(self.automata[0], text))
        tokens = [text]
        for separator in self.automata:
            pieces = (piece for token in tokens for piece in _between(separator, token))
            tokens = [piece for piece in pieces if len(piece) >= self.mincharnum]
        return tokens

    def _matches(self, token: Automaton, text: str) -> Iterator[str]:
        at = 0
        while span := token.search(text, at):
            begin, at = span
            if at - begin >= self.mincharnum:
                yield text[begin:at]
            else:
                at = begin + 1


def _between(separator: Automaton, text: str) -> Iterator[str]:
    """A separator that matches the empty string takes the next character with it."""
    at = 0
    while span := separator.search(text, at):
        yield text[at : span[0]]
        at = max(span[1], span[0] + 1)
    yield text[at:]
