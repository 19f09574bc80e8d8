"""Caches, and the digests that key them by content."""

from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import fields, is_dataclass
from functools import cached_property
from threading import Lock
from typing import Any
from uuid import uuid4

import cloudpickle
import numpy as np
from cachetools import LRUCache
from xxhash import xxh3_128

# The most memory that the stored fits of one `DecisionModel` take.
MAX_STORE_BYTES = 256_000_000
# An allowance for the key and the Python objects of one stored value.
ENTRY_BYTES = 2_000


def compute_digest(*values: object) -> bytes:
    """Return a 128-bit hash of the content of arrays, scalars and their containers.

    A dataclass counts as its fields, except those with `compare=False`. Any other
    object, such as a function, makes the digest unique: it can only cause a miss.
    """
    hasher = xxh3_128()
    _hash_value(hasher, values)
    return hasher.digest()


class Digestible:
    """A base for immutable dataclasses, which computes their digest once."""

    @cached_property
    def digest(self) -> bytes:
        return compute_digest(*self.list_content())

    def list_content(self) -> list[object]:
        """Return the values that `digest` covers."""
        return _list_fields(self)


class Cache(dict[Hashable, Any]):
    """A dict that computes missing values on request."""

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self:
            self[key] = compute()
        return self[key]


class FitStore:
    """The fits that all analyses of one model share, up to `MAX_STORE_BYTES`.

    It is thread-safe, evicts the least recently used value, and is empty after
    pickling. A key must determine its value, which nobody may modify.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._entries = LRUCache[Hashable, tuple[Any, float]](
            MAX_STORE_BYTES, getsizeof=lambda entry: entry[1]
        )

    def __reduce__(self) -> tuple[type[FitStore], tuple[()]]:
        return FitStore, ()

    @property
    def byte_count(self) -> float:
        return self._entries.currsize

    def get_or_compute[T](
        self, key: Hashable, compute: Callable[[], T], byte_count: int | None = None
    ) -> T:
        """Return the value of `key`. Without `byte_count`, it is sized by pickling."""
        with self._lock:
            entry = self._entries.get(key)
        if entry is not None:
            return entry[0]
        # Outside the lock, two threads may compute one value, but neither waits.
        value = compute()
        size = ENTRY_BYTES + (byte_count or _measure_size(value))
        if size <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = value, size
        return value


def _hash_value(hasher: xxh3_128, value: object) -> None:
    # Each value starts with its type and length, so that no two encodings coincide.
    match value:
        case Digestible():
            hasher.update(type(value).__name__.encode() + value.digest)
        case np.ndarray() if not value.dtype.hasobject:
            hasher.update(f"array{value.dtype.str}{value.shape}".encode())
            is_one_block = value.flags.c_contiguous or value.ndim < 2
            for block in [value] if is_one_block else value:
                hasher.update(np.ascontiguousarray(block).data)
        case None | int() | float() | str() | bytes() | slice() | np.generic():
            hasher.update(f"{value!r},".encode())
        case tuple() | list():
            hasher.update(f"sequence{len(value)},".encode())
            for item in value:
                _hash_value(hasher, item)
        case _ if is_dataclass(value):
            _hash_value(hasher, (type(value).__name__, *_list_fields(value)))
        case Mapping():
            _hash_value(hasher, ("mapping", *value.items()))
        case Set():
            _hash_value(hasher, ("set", *sorted(map(compute_digest, value))))
        case _:
            hasher.update(uuid4().bytes)


def _list_fields(instance: Any) -> list[object]:
    return [getattr(instance, each.name) for each in fields(instance) if each.compare]


class _ByteCounter:
    """A file that counts what is written to it, and raises beyond the store's limit."""

    byte_count = 0

    def write(self, data: Any) -> None:
        self.byte_count += memoryview(data).nbytes
        if self.byte_count > MAX_STORE_BYTES:
            raise OverflowError


def _measure_size(value: object) -> float:
    """Return the pickled size, which includes memory that compiled libraries hold."""
    counter = _ByteCounter()
    try:
        cloudpickle.dump(value, counter)
    except Exception:  # too large, or of unknown size: it is not stored
        return np.inf
    return counter.byte_count
