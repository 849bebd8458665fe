"""Which releases of JAX can call the kernels. Any other runs the interpreter under lax.scan.

A handler that misreads XLA's structures crashes the process, and JAX's rules for primitives are
not a stable interface. So a release counts as known only once the tests have passed on it.
Its patch releases are taken on trust. docs/jax.md lists those that were run.
"""

import logging
import re
from functools import cache

import jax
import jaxlib

OLDEST, NEWEST = (0, 10), (0, 12)

_log = logging.getLogger("recurra")


@cache
def is_known() -> bool:
    for package in (jax, jaxlib):
        version = getattr(package, "__version__", "")
        if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
            known = " to ".join(".".join(map(str, each)) for each in (OLDEST, NEWEST))
            give_up(f"{package.__name__} is {version}, and Recurra knows the FFI of {known}")
            return False
    return True


def give_up(reason: str) -> None:
    _log.warning("%s. Cells will run under lax.scan, which is slower than the kernels.", reason)
