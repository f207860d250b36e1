"""AMDGPU code generation, in a child process, since LLVM ends its process on the few things that it cannot select.

The child runs this file as a script, so that it imports nothing but llvmlite.
"""

import os
import subprocess
import sys

TRIPLE, MODELS = "amdgcn-amd-amdhsa", {"reloc": "pic", "codemodel": "default"}


def emit(bitcode: bytes, arch: str, level: int, as_text: bool) -> bytes:
    """Assembly or an object file. A ``RuntimeError`` holds LLVM's last words."""
    child = subprocess.run(
        [sys.executable, "-S", "-P", __file__, arch, str(level), "text" if as_text else "object"],
        input=bitcode,
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise RuntimeError(reason or f"status {child.returncode}")
    return child.stdout


def _serve(arch: str, level: str, form: str) -> None:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=arch, opt=int(level), **MODELS)
    module = llvm.parse_bitcode(sys.stdin.buffer.read())
    sys.stdout.buffer.write(machine.emit_assembly(module).encode() if form == "text" else machine.emit_object(module))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
