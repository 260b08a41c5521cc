"""If, Loop and Scan. A subgraph takes its own inputs, then the outer values that it reads."""

from typing import Any

from torch import nn

from .base import HostBool, Op, first, op


@op
class If(Op):
    then_branch: nn.Module
    else_branch: nn.Module

    def forward(self, cond: HostBool, *captured: Any) -> Any:
        results = self.then_branch(*captured) if cond else self.else_branch(*captured)
        return first(len(results), *results)
