"""Lowers the function of classifier.py to linalg, and has IREE compile and run it.

Needs JAX, iree-base-compiler and iree-base-runtime: python examples/classifier_on_iree.py
"""

import numpy as np
from classifier import ARGUMENTS, classifier, hlo_text
from iree import compiler, runtime

import hlo_dialect as hlo

module = hlo.parse(hlo_text())
hlo.run_passes(module, "optimize,fusion,convert-hlo-to-linalg{strict=true}")
binary = compiler.compile_str(
    hlo.to_mlir(module),
    target_backends=["llvm-cpu"],
    extra_args=["--iree-llvmcpu-target-cpu=host"],
)
program = runtime.load_vm_flatbuffer(binary, driver="local-sync")
name = hlo.entry(module).parent_op().sym_name.data  # XLA puts a number after "main".
result = program[name](*ARGUMENTS).to_host()

np.testing.assert_allclose(result, classifier(*ARGUMENTS), atol=1e-5)
print("IREE and JAX agree on the classes", result.argmax(-1))
