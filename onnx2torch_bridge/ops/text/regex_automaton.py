"""Matches RE2 patterns without backtracking, so that no pattern takes exponential time."""

from string import ascii_letters, digits

from .regex_parser import Anchor, Characters, Choice, Repeat, Term, parse

States = frozenset[int]

_ACCEPT = 0
_LARGEST_PROGRAM = 100_000
_LARGEST_CACHE = 50_000
_KINDS = {**dict.fromkeys(ascii_letters + digits + "_", "w"), "\n": "\n", "": ""}
"""All that anchors ask about a character: is it in a word, a newline or absent, or else " "."""


class Automaton:
    """Thompson's construction. The steps between sets of states are cached as they are met."""

    def __init__(self, pattern: str) -> None:
        self._program: list[tuple[Characters | Anchor | None, list[int]]] = [(None, [])]
        self._start = frozenset({self._compile(parse(pattern), _ACCEPT)})
        self._steps: dict[tuple[States, str, str], tuple[bool, States]] = {}

    def matches(self, text: str) -> bool:
        return self._longest(text, 0) == len(text)

    def search(self, text: str, start: int) -> tuple[int, int] | None:
        """The span of the leftmost match from `start` on, at its longest."""
        for begin in range(start, len(text) + 1):
            if (end := self._longest(text, begin)) is not None:
                return begin, end
        return None

    def _longest(self, text: str, at: int) -> int | None:
        states, end, character = self._start, None, text[at - 1] if at else ""
        while states:
            key = (states, _KINDS.get(character, " "), character := text[at : at + 1])
            accepts, states = self._steps.get(key) or self._step(*key)
            if accepts:
                end = at
            at += 1
        return end

    def _step(self, states: States, before: str, character: str) -> tuple[bool, States]:
        """Whether a match ends before `character`, and the states that follow it."""
        seen, pending, following = set(states), list(states), set()
        while pending:
            test, targets = self._program[pending.pop()]
            if isinstance(test, Characters):
                if character and character in test:
                    following.update(targets)
            elif test is None or _holds(test, before, _KINDS.get(character, " ")):
                pending.extend(target for target in targets if target not in seen)
                seen.update(targets)
        if len(self._steps) > _LARGEST_CACHE:
            self._steps.clear()
        self._steps[states, before, character] = step = (_ACCEPT in seen, frozenset(following))
        return step

    def _add(self, test: Characters | Anchor | None, *targets: int) -> int:
        if len(self._program) > _LARGEST_PROGRAM:
            raise ValueError("the pattern is too large")
        self._program.append((test, list(targets)))
        return len(self._program) - 1

    def _compile(self, term: Term, then: int) -> int:
        """Adds states that match `term` and go on to `then`. Returns the first."""
        if isinstance(term, Choice):
            return self._add(None, *(self._chain(option, then) for option in term.options))
        if not isinstance(term, Repeat):
            return self._add(term, then)
        rest = self._add(None, then)
        if term.most is None:
            self._program[rest][1].append(self._compile(term.term, rest))
        else:
            for _ in range(term.most - term.least):
                rest = self._add(None, then, self._compile(term.term, rest))
        return self._chain((term.term,) * term.least, rest)

    def _chain(self, terms: tuple[Term, ...], then: int) -> int:
        for term in reversed(terms):
            then = self._compile(term, then)
        return then


def _holds(anchor: Anchor, before: str, after: str) -> bool:
    if anchor.kind in "bB":
        return ((before == "w") != (after == "w")) == (anchor.kind == "b")
    neighbour = before if anchor.kind in "A^" else after
    return not neighbour or (neighbour == "\n" and anchor.kind in "^$")
