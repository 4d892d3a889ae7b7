"""LLVM's code generator, as a script that answers requests on its standard input.

LLVM ends the process when it meets a fault of its own. Here that is not the user's process, and
several programs can be compiled at once.
"""

import functools
import pickle
import sys

import llvmlite.binding as llvm


@functools.cache
def target(level: int, for_host: bool) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    family = llvm.Target.from_triple(llvm.get_process_triple())
    return family.create_target_machine(*(host if for_host else ("", "")), level, "pic", "small")


def object_code(text: str, level: int, for_host: bool) -> bytes:
    """The text is already vectorised and simplified, so no other pass runs first."""
    machine = target(level, for_host)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return machine.emit_object(module)


if __name__ == "__main__":
    while True:  # until the input ends, which raises
        pickle.dump(object_code(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
