"""Parses regular expressions in RE2's syntax.

Python's `re` reads several of them differently, and cannot find the longest match.
"""

import re
import sys
import unicodedata
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Characters:
    """Any one character from ranges, Unicode categories and other sets, or from outside them."""

    ranges: tuple[tuple[str, str], ...] = ()
    categories: tuple[str, ...] = ()
    subsets: tuple["Characters", ...] = ()
    negated: bool = False
    ignores_case: bool = False

    def __contains__(self, character: str) -> bool:
        forms = _case_forms().get(_folded(character), character) if self.ignores_case else character
        is_listed = any(
            any(low <= form <= high for low, high in self.ranges)
            or ((kind := unicodedata.category(form)) != "Cn" and kind.startswith(self.categories))
            for form in forms
        )
        return self.negated != (is_listed or any(character in subset for subset in self.subsets))


@dataclass(frozen=True)
class Anchor:
    kind: str
    """A, z, b or B as in the escapes; ^ and $ are the ends of a line."""


@dataclass(frozen=True)
class Choice:
    options: tuple[tuple["Term", ...], ...]


@dataclass(frozen=True)
class Repeat:
    term: "Term"
    least: int
    most: int | None


Term = Characters | Anchor | Choice | Repeat

# Each pair of characters is a range.
_POSIX = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\0\x7f",
    "blank": "\t\t  ",
    "cntrl": "\0\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZaz__",
    "xdigit": "09AFaf",
}
_PERL = {"d": "09", "s": "\t\n\f\r  ", "w": _POSIX["word"]}
_CONTROLS = dict(zip("aftnrv", "\a\f\t\n\r\v", strict=True))
_CATEGORY = r"C[cfos]?|L[lmotu]?|M[cen]?|N[dlo]?|P[cdefios]?|S[ckmo]?|Z[lps]?"
_REPETITION = r"(?:([*+?])|\{(0|[1-9][0-9]*)(,(0|[1-9][0-9]*)?)?\})\??"
_LARGEST_COUNT = 1000


def _folded(character: str) -> str:
    return next(f for f in (character.casefold(), character.lower(), character) if len(f) == 1)


@cache
def _case_forms() -> dict[str, str]:
    """All the characters that fold to each one. None has a case beyond the first two planes."""
    forms: dict[str, str] = {}
    for character in map(chr, range(0x20000)):
        if character.casefold() != character and (folded := _folded(character)) != character:
            forms[folded] = forms.get(folded, folded) + character
    return forms


def parse(pattern: str) -> Choice:
    """Greedy and lazy repeats come out alike, since they match the same strings."""
    parser = _Parser(pattern)
    choice = parser.choice()
    if parser.at < len(pattern):
        raise parser.error("a ) that closes nothing")
    return choice


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.pattern, self.at = pattern, 0
        self.flags: frozenset[str] = frozenset()

    def error(self, problem: str) -> ValueError:
        return ValueError(f"the pattern {self.pattern!r} has {problem}, near offset {self.at}")

    def take(self, token: str) -> re.Match[str] | None:
        if found := re.compile(token, re.DOTALL).match(self.pattern, self.at):
            self.at = found.end()
        return found

    def choice(self) -> Choice:
        options: list[list[Term]] = [[]]
        while not self.take(r"(?=\))|\Z"):
            terms = options[-1]
            if self.take(r"\|"):
                options.append([])
            elif found := self.take(_REPETITION):
                if not terms or self.take(_REPETITION):
                    raise self.error("a repetition with nothing to repeat")
                terms[-1] = Repeat(terms[-1], *self._counts(found))
            elif found := self.take(r"\\Q(.*?)(?:\\E|\Z)"):
                terms.extend(self._set(character * 2) for character in found[1])
            elif found := self.take(r"\(\?([imsU]*)(?:-([imsU]+))?\)"):
                self._set_flags(found)
            else:
                terms.append(self._atom())
        return Choice(tuple(map(tuple, options)))

    def _counts(self, found: re.Match[str]) -> tuple[int, int | None]:
        if found[1]:
            return int(found[1] == "+"), 1 if found[1] == "?" else None
        least = int(found[2])
        most = int(found[4]) if found[4] else least
        if not least <= most <= _LARGEST_COUNT:
            raise self.error("a repetition count out of range")
        return least, None if found[3] == "," else most

    def _set_flags(self, found: re.Match[str]) -> None:
        self.flags = self.flags.union(found[1]).difference(found[2] or "")

    def _atom(self) -> Term:
        if self.take(r"\("):
            return self._group()
        if self.take(r"\["):
            return self._class()
        if self.take(r"\."):
            return self._set("" if "s" in self.flags else "\n\n", negated=True)
        if found := self.take(r"[$^]"):
            return Anchor(found[0] if "m" in self.flags else "A" if found[0] == "^" else "z")
        if found := self.take(r"\\([AzbB])"):
            return Anchor(found[1])
        return self._named_set() or self._set(self._character() * 2)

    def _group(self) -> Choice:
        outer = self.flags
        if found := self.take(r"\?([imsU]*)(?:-([imsU]+))?:"):
            self._set_flags(found)
        elif not self.take(r"\?P?<\w+>") and self.take(r"\?"):
            raise self.error("a kind of group that RE2 lacks")
        choice = self.choice()
        if not self.take(r"\)"):
            raise self.error("an unclosed (")
        self.flags = outer
        return choice

    def _class(self) -> Characters:
        negated = bool(self.take(r"\^"))
        subsets: list[Characters] = []
        while not (subsets and self.take(r"\]")):
            if found := self.take(r"\[:(\^?)(.*?):\]"):
                if found[2] not in _POSIX:
                    raise self.error("an unknown class name")
                subsets.append(self._set(_POSIX[found[2]], negated=bool(found[1])))
            elif named := self._named_set():
                subsets.append(named)
            else:
                low = self._character()
                high = self._character() if self.take(r"-(?!\])") else low
                if high < low:
                    raise self.error("a range that runs backwards")
                subsets.append(self._set(low + high))
        return Characters(subsets=tuple(subsets), negated=negated)

    def _set(self, ends: str, *categories: str, negated: bool = False) -> Characters:
        ranges = tuple(zip(ends[::2], ends[1::2], strict=True))
        return Characters(ranges, categories, negated=negated, ignores_case="i" in self.flags)

    def _named_set(self) -> Characters | None:
        if found := self.take(r"\\([dswDSW])"):
            return self._set(_PERL[found[1].lower()], negated=found[1].isupper())
        if not (found := self.take(r"\\([pP])(?:\{(\^?)(\w*)\}|(\w))")):
            return None
        name, negated = found[3] or found[4] or "", (found[1] == "P") != bool(found[2])
        if name == "Any":
            return self._set("", negated=not negated)
        if not re.fullmatch(_CATEGORY, name):
            raise self.error("a Unicode class that is not a general category, such as a script")
        return self._set("", name, negated=negated)

    def _character(self) -> str:
        if found := self.take(r"[^\\]|\\[\x00-/:-@\[-`{-\x7f]"):
            return found[0][-1]
        if found := self.take(r"\\([aftnrv])"):
            return _CONTROLS[found[1]]
        if found := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(found[1], 8))
        found = self.take(r"\\x(?:\{([0-9a-fA-F]+)\}|([0-9a-fA-F]{2}))")
        if found and (code := int(found[1] or found[2], 16)) <= sys.maxunicode:
            return chr(code)
        raise self.error("an unclosed [, or an escape that is not supported")
