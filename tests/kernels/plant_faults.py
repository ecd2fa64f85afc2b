"""Do the kernel tests bite? Plants one fault at a time in a copy of the kernels, and runs their test."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS_FAILED = 1

# What is wrong, the file, its right and wrong text, and the tests to select.
FAULTS = [
    (
        "the odd keys' mask is dropped",
        "attention/tiled.py",
        "columns[None, :] < odd",
        "columns[None, :] >= 0",
        "backend_matches and triton",
    ),
    (
        "causal is off by one",
        "attention/tiled.py",
        "<= rows[:, None] + k_length",
        "< rows[:, None] + k_length",
        "backend_matches and triton",
    ),
    (
        "the softmax's sum is not rescaled",
        "attention/tiled.py",
        "mass * decay,",
        "mass,",
        "backend_matches and triton",
    ),
    (
        "the newest key is missed",
        "decode_attention.py",
        ".to(tl.int64) + 1, slots",
        ".to(tl.int64), slots",
        "test_decode_attention",
    ),
    (
        "a product accumulates in 16 bits",
        "fused_linear.py",
        "1), total, WIDE)",
        "1), total, WIDE).to(tl.float16).to(tl.float32)",
        "test_fused_linear",
    ),
    (
        "squares are summed in 16 bits",
        "rms_norm.py",
        "tl.sum(x * x, 1,",
        "tl.sum((x * x).to(tl.float16), 1,",
        "test_rms_norm",
    ),
    (
        "padding counts in the variance",
        "modulated_norm.py",
        "tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)",
        "x - tl.sum(x) / WIDTH",
        "test_modulated_norm",
    ),
    (
        "a stride is taken for the width",
        "swiglu.py",
        "row * x_stride + WIDTH",
        "row * 2 * WIDTH + WIDTH",
        "test_swiglu",
    ),
    (
        "keys take the queries' weight",
        "qk_norm_rope.py",
        "(k, k_weight_ptr,",
        "(k, q_weight_ptr,",
        "test_qk_norm_rope",
    ),
    (
        "top-k keeps one too many",
        "sample.py",
        "_highest_floor(weights_ptr, top_k,",
        "_highest_floor(weights_ptr, top_k + 1,",
        "draw",
    ),
]


def tests_fail(file, right, wrong, selection):
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(ROOT / "kernels/omni_kernels", Path(folder) / "omni_kernels") / file
        text = source.read_text()
        assert text.count(right) == 1, f"{file} no longer holds {right!r} once"
        source.write_text(text.replace(right, wrong))
        command = [sys.executable, "-m", "pytest", "-qx", "tests/kernels", "-k", selection]
        environment = os.environ | {"PYTHONPATH": folder, "NO_SHRINKING": "1"}
        return (
            subprocess.run(command, cwd=ROOT, env=environment, capture_output=True).returncode == TESTS_FAILED
        )


if __name__ == "__main__":
    _, file, right, _, selection = FAULTS[-3]
    assert not tests_fail(file, right, right, selection), "the tests fail with no fault planted"
    caught = 0
    for name, *fault in FAULTS:
        caught += (failed := tests_fail(*fault))
        print("caught" if failed else "MISSED", name, flush=True)
    print(f"{caught} of {len(FAULTS)} caught")
    sys.exit(caught < len(FAULTS))
