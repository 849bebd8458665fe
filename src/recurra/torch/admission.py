"""Have torch.compile accept our layers.

Its front end refuses every instance of nn.RNN, nn.GRU and nn.LSTM, since it cannot trace their
forward. Ours must be such instances, because models ask `isinstance(self.rnn, nn.LSTM)`. Its own
switch, `allow_rnn`, would also change how torch.nn's layers compile, so that is set only while it
looks at one of ours. If a later PyTorch has no such method, ours break the graph as those do.
"""

from collections.abc import Callable
from typing import Any

import wrapt


def admit(kind: type) -> None:
    """This waits for Dynamo to be imported, which takes seconds."""

    def patch(builder: Any) -> None:
        def wrap_module(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
            if not any(isinstance(each, kind) for each in args):
                return original(*args, **kwargs)
            with builder.config.patch(allow_rnn=True):
                return original(*args, **kwargs)

        if hasattr(builder.VariableBuilder, "wrap_module"):
            wrapt.wrap_function_wrapper(builder, "VariableBuilder.wrap_module", wrap_module)

    wrapt.register_post_import_hook(patch, "torch._dynamo.variables.builder")
