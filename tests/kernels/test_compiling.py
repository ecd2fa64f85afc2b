"""The interpreter accepts code that Triton's compiler refuses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import omni_kernels


@pytest.mark.parametrize(("capability", "shared_kib"), [("90", 227), ("89", 99)])
def test_every_kernel_compiles_and_fits(capability, shared_kib):
    script = Path(__file__).with_name("compile_for_gpu.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, script, capability], env=environment, text=True)
    compiled = [json.loads(line) for line in output.splitlines()]

    sources = Path(omni_kernels.__file__).parent.rglob("*.py")
    with_kernels = {source.stem for source in sources if "kernel[" in source.read_text()}
    assert {module.rpartition(".")[2] for module, _, _ in compiled} == with_kernels
    assert max(shared_bytes for _, shared_bytes, _ in compiled) <= 1024 * shared_kib
    on_matrix_units = {module.rpartition(".")[2] for module, _, multiplies in compiled if multiplies}
    assert on_matrix_units == {"tiled", "fused_linear", "decode_attention"}
