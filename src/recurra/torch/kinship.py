"""How a layer passes for torch.nn's own without inheriting from it.

Models ask `isinstance(self.rnn, nn.LSTM)`, but torch.compile refuses any module that says yes. So
`__class__`, which `isinstance` also consults, names a twin that does inherit, except while
compiling. A class that derives from a twin, as a parametrised layer's does, has no need of this.
"""

from typing import Any, ClassVar

import torch
from torch import nn


class PassesForOriginal(nn.Module):
    _original: ClassVar[type[nn.RNNBase]]

    @property
    def __class__(self) -> type:
        own = type(self)
        hidden = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
        return own if hidden or issubclass(own, self._original) else joined(own, self._original)

    @__class__.setter
    def __class__(self, new: type) -> None:
        # Removing the last parametrisation sets the class back to the twin.
        first, *rest = vars(new).get("_parents", (new,))
        vars(object)["__class__"].__set__(self, first if rest == [self._original] else new)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        """Pickle cannot find a joined class by its name."""
        return blank, _ancestry(type(self)), self.__getstate__()  # type: ignore[no-untyped-call]


_joined: dict[tuple[type, ...], type] = {}


def joined(*parents: type) -> type:
    """The one class with these parents. It has the name of the first."""
    if parents not in _joined:
        attributes = {"_parents": parents, "__module__": parents[0].__module__}
        _joined.setdefault(parents, type(parents[0].__name__, parents, attributes))
    return _joined[parents]


def _ancestry(kind: type) -> tuple[type, ...]:
    return vars(kind).get("_parents", (kind,))  # type: ignore[no-any-return]


def blank(*parents: type) -> Any:
    """Pickles name this function."""
    return object.__new__(joined(*parents) if len(parents) > 1 else parents[0])
