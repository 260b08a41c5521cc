"""Times a session's loading and runs, for a trace file in Chrome's format."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self.path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self.events: list[dict[str, Any]] = []

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.time_ns()
        yield
        self.events.append(
            {
                "cat": "Session",
                "name": name,
                "ph": "X",
                "pid": os.getpid(),
                "tid": threading.get_native_id(),
                "ts": (start - self.start_ns) // 1000,
                "dur": (time.time_ns() - start) // 1000,
                "args": {},
            }
        )

    def write(self) -> str:
        Path(self.path).write_text(json.dumps(self.events))
        return self.path
