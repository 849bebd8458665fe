"""From a module's PyTorch operations to a step of Recurra's graph.

`runs` replays the cell on stand-ins against its `tapes`. If it does something new, `recordings` has
a `recorder` hand each operation to the `translator`, which carries it out on sample tensors and
follows their `elements` through the table in `operations`.
"""
