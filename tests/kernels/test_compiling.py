"""Compiles every kernel for each GPU, because the interpreter accepts code that no GPU can run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import omni_kernels
from marks import long_except
from posing import GPUS

ATTENTION = "tiled._attention_kernel"
PERSISTENT_MATMUL = "_scaled_mm._persistent_linear_kernel"
MATMUL_KERNELS = {
    ATTENTION,
    "fused_linear._fused_linear_kernel",
    "int4_linear._matvec_kernel",
    "decode_attention._decode_split_kernel",
    PERSISTENT_MATMUL,
    "_scaled_mm._pointer_linear_kernel",
}
QUICK_GPUS = ("sm_90", "gfx942")  # `make test` compiles for one GPU of each vendor.


def compile_for(name, shapes):
    script = Path(__file__).with_name("compile_for_gpu.py")
    paths = [str(script.parents[1])]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    output = subprocess.check_output([sys.executable, script, name, shapes], env=environment, text=True)
    return [json.loads(line) for line in output.splitlines()]


def modules_with_kernels(name):
    files = Path(omni_kernels.__file__).parent.rglob("*.py")
    modules = {file.stem for file in files if "kernel[" in file.read_text()}
    # Only Hopper uses the quantizing epilogue.
    return modules if name == "sm_90" else modules - {"fp8_linear_quantize"}


@pytest.mark.parametrize("name", long_except(QUICK_GPUS, GPUS))
@pytest.mark.parametrize("shapes", long_except(["samples"], ["samples", "real"]))
def test_every_kernel_compiles_and_fits(name, shapes):
    gpu = GPUS[name]
    kernels = compile_for(name, shapes)
    assert {kernel["kernel"].partition(".")[0] for kernel in kernels} == modules_with_kernels(name)
    assert any(kernel["kernel"] == PERSISTENT_MATMUL for kernel in kernels) == (name == "sm_90")
    for kernel in kernels:
        assert kernel["shared"] <= 1024 * gpu.shared_kib, kernel
        assert kernel["threads"] <= 1024, kernel
        if kernel["fp32_dot"]:  # Float32 kernels need only fit; they are not meant to be fast.
            continue
        assert bool(kernel["matrix"]) == (kernel["kernel"] in MATMUL_KERNELS or kernel["rotates"]), kernel
        assert not kernel["spills"], kernel
        if kernel["kernel"] == ATTENTION:
            assert gpu.matrix_instruction in kernel["matrix"], kernel
            assert not kernel["narrow_loads"], kernel
