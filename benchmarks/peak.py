"""One core's peak float32 rate: a loop of independent multiply-adds on its widest vectors."""

import ctypes
from functools import cache

import llvmlite.binding as llvm

TURNS = 200_000


@cache
def compile_loop():
    """A call that runs the loop, and how many multiply-adds it makes."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    # Enough sums to hide the latency of every unit, and few enough to stay in registers.
    sums = range(24 if features.get("avx512f") or features.get("neon") else 12)
    vector, fuse = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32"
    add_square = f"call {vector} {fuse}({vector} %factor, {vector} %factor, {vector} %old#)"

    def each(line):
        return "\n".join(line.replace("#", str(index)) for index in sums)

    # Volatile loads and stores keep LLVM from merging the sums or dropping them.
    module = llvm.parse_assembly(f"""
        declare {vector} {fuse}({vector}, {vector}, {vector})
        define void @peak(ptr %memory) {{
        entry:
            %factor = load volatile {vector}, ptr %memory, align 4
            {each(f"%start# = load volatile {vector}, ptr %memory, align 4")}
            br label %loop
        loop:
            %turn = phi i64 [0, %entry], [%next, %loop]
            {each(f"%old# = phi {vector} [%start#, %entry], [%new#, %loop]")}
            {each(f"%new# = {add_square}")}
            %next = add i64 %turn, 1
            %done = icmp eq i64 %next, {TURNS}
            br i1 %done, label %exit, label %loop
        exit:
            {each(f"store volatile {vector} %new#, ptr %memory, align 4")}
            ret void
        }}""")
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features.flatten()
    )
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("peak"))
    loop.engine = engine  # The code lives only as long as its engine.
    memory = (ctypes.c_float * lanes)()
    return lambda: loop(memory), TURNS * len(sums) * lanes
