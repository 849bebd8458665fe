"""Each elementwise primitive in Triton. `real` is the kernel's float type."""

LOWERINGS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "power": "libdevice.pow({0}, {1})",
    # Triton negates by subtracting from zero, which loses the sign of a zero.
    "negative": "{0} * -1",
    "absolute": "tl.abs({0})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "exp": "libdevice.exp({0})",
    "expm1": "libdevice.expm1({0})",
    "log": "libdevice.log({0})",
    "log1p": "libdevice.log1p({0})",
    "sqrt": "libdevice.sqrt({0})",
    "erf": "libdevice.erf({0})",
    "sigmoid": "1 / (1 + libdevice.exp({0} * -1))",
    "tanh": "libdevice.tanh({0})",
    "less": "({0} < {1}).to({real})",
    "less_equal": "({0} <= {1}).to({real})",
    "equal": "({0} == {1}).to({real})",
    "not_equal": "({0} != {1}).to({real})",
    "where": "tl.where({0} != 0, {1}, {2})",
    "straight_through": "{0}",
}

# For each reduction, the primitive that joins two parts, its neutral value, and the reduction
# itself along the given axis. Triton's maximum passes over NaN.
REDUCTIONS = {
    "sum": ("add", "0", "tl.sum({0}, {1}, keep_dims=True)"),
    "max": (
        "maximum",
        "float('-inf')",
        "tl.max({0}, {1}, keep_dims=True) + tl.sum(tl.where({0} != {0}, {0}, 0), {1}, True)",
    ),
}
