"""Lets our containers of arrays pass through JAX's transformations, without importing JAX."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# The classes that JAX does not know yet, with their functions to flatten and to unflatten.
_waiting: list[tuple[type, Callable[..., Any], Callable[..., Any]]] = []


def declare_container(
    kind: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]
) -> None:
    """Make a class a pytree. Each instance must `share_containers`."""
    _waiting.append((kind, flatten, unflatten))
    share_containers()


def share_containers() -> None:
    """JAX may be imported before Recurra, after it, or never."""
    if _waiting and (trees := getattr(sys.modules.get("jax"), "tree_util", None)):
        with suppress(IndexError):  # Another thread may take the last one.
            while True:
                trees.register_pytree_node(*_waiting.pop())
