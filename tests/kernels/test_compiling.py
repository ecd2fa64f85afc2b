"""The interpreter accepts code that Triton's compiler refuses, and the compiler what no card can hold."""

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
MULTIPLYING = {
    ATTENTION,
    "fused_linear._fused_linear_kernel",
    "decode_attention._decode_split_kernel",
    "fp8_linear._fp8_linear_kernel",
    "_fp8_gemm._fp8_gemm_kernel",
}
QUICK = "sm_90", "gfx942"  # one of each vendor


def compile_for(name, shapes):
    script = Path(__file__).with_name("compile_for_gpu.py")
    paths = [str(script.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    output = subprocess.check_output([sys.executable, script, name, shapes], env=environment, text=True)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize("name", long_except(QUICK, GPUS))
@pytest.mark.parametrize("shapes", long_except(["samples"], ["samples", "real"]))
def test_every_kernel_compiles_and_fits(name, shapes):
    kernels, gpu = compile_for(name, shapes), GPUS[name]
    sources = Path(omni_kernels.__file__).parent.rglob("*.py")
    with_kernels = {source.stem for source in sources if "kernel[" in source.read_text()}
    with_kernels -= {"quantize"} if name in ("sm_80", "gfx1100") else set()  # they have no FP8 type
    with_kernels -= set() if name in ("sm_89", "sm_90", "sm_100") else {"_fp8_gemm"}
    with_kernels -= set() if name == "sm_90" else {"fp8_linear"}
    assert {kernel["kernel"].partition(".")[0] for kernel in kernels} == with_kernels
    for kernel in kernels:
        assert kernel["shared"] <= 1024 * gpu.shared_kib and kernel["threads"] <= 1024, kernel
        if not kernel["wide"]:
            assert bool(kernel["matrix"]) == (kernel["kernel"] in MULTIPLYING), kernel
            assert not kernel["spills"], kernel
            if kernel["kernel"] == ATTENTION:
                assert gpu.matrix_instruction in kernel["matrix"] and not kernel["narrow_loads"], kernel
