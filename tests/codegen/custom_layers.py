"""Operators as a user would define them: at the top level of a module."""

from torch import nn


class Scale(nn.Module):
    def __init__(self, factor, **others):
        super().__init__()
        self.factor = 2 * factor  # Not the argument, so only the node can say what that was.
        self.shift = len(others)

    def forward(self, x):
        return x * self.factor + self.shift


class Forgetful(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.twice = 2 * factor

    def forward(self, x):
        return x * self.twice
