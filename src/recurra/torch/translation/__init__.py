"""From a module's PyTorch operations to a step of Recurra's graph.

`tapes` runs the cell on stand-ins. The first time that it does something, `translator` carries that
out on sample tensors, whose `elements` it follows through the table in `operations`.
"""
