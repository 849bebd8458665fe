"""Compile kernels for an H100 with no card at hand, and read what they would use of it.

Triton either interprets or compiles for the life of a process, so this runs in one of its own.
"""

import os
import re
import subprocess
import tempfile


def stop_interpreting():
    os.environ.pop("TRITON_INTERPRET", None)


def resources(name, text, warps):
    """Registers and spilled bytes for each thread, shared bytes, and the PTX."""
    import triton
    from triton.backends.compiler import GPUTarget

    from recurra.backends.gpu.kernels import Kernel

    compiled = Kernel(name, text, warps).compile(GPUTarget("cuda", 90, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return registers, spilled, compiled.metadata.shared, compiled.asm["ptx"]
