"""What is kept per shape."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class BoundedCache(Generic[Value]):
    """A thread-safe map that forgets its oldest entry when full. Copies of it start empty."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[Hashable, Value] = {}
        self._lock = threading.Lock()
        self.get = self._entries.get  # Reading a dict needs no lock.

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> Any:
        return type(self), (self.capacity,)

    def put(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > self.capacity:
                del self._entries[next(iter(self._entries))]
        return value

    def fetch(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Threads that miss at the same moment each make the value."""
        found = self.get(key)
        return self.put(key, make()) if found is None else found
