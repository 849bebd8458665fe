"""Each operator against Recurra's own engine, and against the framework that it comes from.

The modules `operator`, `engine`, `paddle` and `tensorflow` each have `settings(case)`, which yields
a `(run, read)` pair for every setting that may be its fastest. `read(run())` is the array that is
checked: the outputs, or for a gradient that of the inputs.
"""
