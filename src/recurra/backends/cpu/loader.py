"""The only place that drives LLVM: IR text to an object file, and that into the process."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from recurra.backends.cpu.target import Target, is_windows
from recurra.sharing import fork_safe_lock

VERSION = ".".join(map(str, llvm.llvm_version_info))

_lock = fork_safe_lock()


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def triple(target: Target) -> str:
    """This system, with the target's architecture.

    Windows gets plain ELF, and its calling convention is spelt out in the IR. LLVM's loader aborts
    on COFF that compares with a constant, and code for Windows calls a library to probe the stack.
    """
    system = "unknown-none-elf" if is_windows() else llvm.get_process_triple().partition("-")[2]
    return f"{target.architecture}-{system}"


def _machine(target: Target) -> Any:
    _initialise()
    # Windows and macOS keep this register for themselves.
    reserved = ("reserve-x18",) if target.architecture == "aarch64" else ()
    return llvm.Target.from_triple(triple(target)).create_target_machine(
        cpu=target.cpu,
        features=",".join(f"+{each}" for each in (*target.extensions, *reserved)),
        opt=2,
        reloc="pic",
        codemodel="small",
        jit=True,
    )


def compile_object(text: str, target: Target) -> bytes:
    """The emitters have already unrolled and tiled, so only clean-up passes run."""
    with (
        _lock,
        llvm.create_context() as context,
        _machine(target) as machine,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(module))


class Library:
    """Loaded machine code, which lasts as long as this object does."""

    def __init__(self, code: bytes, target: Target) -> None:
        with _lock:
            empty = llvm.parse_assembly("")
            # llvmlite's memory manager keeps code and constants within reach of each other.
            # It leaves no room for links to other libraries, so the code must call none.
            self._engine = llvm.create_mcjit_compiler(empty, _machine(target), use_lmm=True)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, function: str) -> int:
        with _lock:
            return int(self._engine.get_function_address(function))
