"""Inputs of chosen and of random sizes, made from those of a model's first data set."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from model_zoo.oracle import Feeds

Resize = Callable[[Feeds], Feeds]


@dataclass(frozen=True)
class Traffic:
    """A seeded series of requests, the same in every process."""

    count: int
    description: str
    requests: Callable[[Feeds], Iterator[Feeds]]
    """Endless. A request leaves out the inputs that are carried over from the last answer."""

    @property
    def label(self) -> str:
        return f"{self.count} {self.description}"


def batch(size: int, feeds: Feeds) -> Feeds:
    return {name: np.resize(array, (size, *array.shape[1:])) for name, array in feeds.items()}


def tokens(rows: int, length: int, feeds: Feeds, seed: int = 0) -> Feeds:
    ids = np.random.default_rng(seed).integers(1000, 30000, (rows, length))
    made = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return {name: made.get(name, np.zeros_like(ids)) for name in feeds}


def phonemes(length: int, feeds: Feeds) -> Feeds:
    ids = np.resize(feeds["input"], (1, length))
    return {**feeds, "input": ids, "input_lengths": np.array([length])}


def streams(size: int, feeds: Feeds) -> Feeds:
    return feeds | {
        "input": feeds["input"].repeat(size, 0),
        "state": feeds["state"].repeat(size, 1),
    }


def picture(height: int, width: int, feeds: Feeds, shift: int = 0) -> Feeds:
    """The first recorded picture, repeated or cut to this size."""
    ((name, images),) = feeds.items()
    tall = images[:1].take(range(height), axis=2, mode="wrap")
    return {name: tall.take(range(shift, shift + width), axis=3, mode="wrap")}


def _draws(choices: range, seed: int = 0) -> Iterator[int]:
    random = np.random.default_rng(seed)
    while True:
        yield int(random.choice(choices))


def _sentences(feeds: Feeds) -> Iterator[Feeds]:
    for number, length in enumerate(_draws(range(4, 129))):
        yield tokens(1, length, feeds, seed=number)


def _utterances(feeds: Feeds) -> Iterator[Feeds]:
    return (phonemes(length, feeds) for length in _draws(range(10, 101)))


def _pictures(heights: range, widths: range, feeds: Feeds) -> Iterator[Feeds]:
    for shift, height, width in zip(count(), _draws(heights, seed=1), _draws(widths)):
        yield picture(height, width, feeds, shift)


def _decode_steps(prompt: int, feeds: Feeds) -> Iterator[Feeds]:
    """The recorded caches are empty."""
    yield feeds | tokens(1, prompt, dict.fromkeys(("input_ids", "attention_mask")))
    for length, token in enumerate(_draws(range(1000, 30000), seed=1), prompt + 1):
        yield {"input_ids": np.array([[token]]), "attention_mask": np.ones((1, length), np.int64)}


def text_lines(height: int) -> Traffic:
    requests = partial(_pictures, range(height, height + 1), range(64, 641))
    return Traffic(200, "lines, 64 to 640 pixels wide", requests)


_SIDES = range(128, 641, 32)  # The detector takes only multiples of 32.
SENTENCES = Traffic(300, "texts of 4 to 128 tokens", _sentences)
UTTERANCES = Traffic(100, "texts of 10 to 100 phonemes", _utterances)
PAGES = Traffic(100, "pages, 128 to 640 pixels a side", partial(_pictures, _SIDES, _SIDES))
DECODING = [Traffic(64, f"tokens after {n}", partial(_decode_steps, n)) for n in (16, 512)]
