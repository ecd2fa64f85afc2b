"""What ships, and the names that programs may rely on."""

import inspect
import json
import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
import typer
from packaging.requirements import Requirement
from PIL import Image

import omni_kernels
import omni_rt
from omni_rt.cli import commands as cli

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, **options).stdout


def test_the_wheel_draws_outside_the_checkout(tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"))
    packages = {path.name for path in site.iterdir() if (path / "__init__.py").exists()}
    assert packages == {"omni_platforms", "omni_kernels", "omni_models", "omni_rt", "omni_bench"}

    # -S keeps the editable install, and so the checkout, off the path.
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    command = ["-S", site / "bin/omni-rt", "generate", "a red circle on a blue background", "-o", "out.png"]
    python(*command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"})
    with Image.open(tmp_path / "out.png") as picture:
        assert picture.getpixel((128, 128)) == pytest.approx((220, 40, 40), abs=20)
        assert picture.getpixel((20, 20)) == pytest.approx((40, 80, 215), abs=20)


@pytest.mark.parametrize(
    ("system", "machine", "installed"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("linux", "ppc64le", False),
        ("win32", "AMD64", False),
    ],
)
def test_a_plain_install_has_flash_attention_where_that_has_a_wheel(system, machine, installed):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (flash,) = (each for each in map(Requirement, dependencies) if each.name == "fa3-fwd")
    assert flash.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == installed


def test_no_outer_folder_is_a_package():
    """A top-level `kernels` package would break transformers."""
    assert [path.parent.name for path in ROOT.glob("*/__init__.py")] == ["omni_rt"]


def test_the_kernels_need_only_torch():
    program = """
import json, sys
sys.modules["triton"] = None
import torch, omni_kernels
assert omni_kernels.rms_norm(torch.full((1, 4), 3.0), torch.ones(4), eps=0).tolist() == [[1, 1, 1, 1]]
print(json.dumps(list(sys.modules)))
"""
    assert not {"omni_models", "omni_rt", "transformers", "pydantic"} & {*json.loads(python("-c", program))}


def test_importing_omni_rt_leaves_torch_for_later():
    assert python("-c", "import sys, omni_rt.cli; print('torch' in sys.modules)").strip() == b"False"


def test_public_names_change_only_on_purpose():
    assert " ".join(omni_rt.__all__) == (
        "CheckpointError Engine EngineError Job Progress QueueFull RequestError Result close generate"
    )
    assert " ".join(omni_kernels.__all__) == (
        "HeadNorm Sequences attention attention_backends attention_with_lse bias_add copy_rows "
        "decode_attention dequantize_fp8 dequantize_gguf fp8_linear fp8_linear_quantize fused_linear "
        "gated_residual_linear group_norm int4_linear int8_linear "
        "linear_gelu modulated_norm modulated_norm_fp8 modulated_norm_int8 patch_diffusers "
        "qk_norm_rope quantize quantize_int8 quantize_module residual_norm residual_norm_fp8 "
        "residual_norm_int8 rms_norm sample scaled_dot_product_attention swiglu unpatch_diffusers"
    )
    assert list(inspect.signature(omni_rt.generate).parameters) == [
        "prompt",
        "model",
        "on_progress",
        "options",
    ]


def test_flags_change_only_on_purpose():
    generate = typer.main.get_command(cli.app).commands["generate"]
    assert " ".join(sorted(flag for parameter in generate.params for flag in parameter.opts)) == (
        "--attention-backend --cache-threshold --cfg-parallel-size --config "
        "--control-guidance-end --control-guidance-start --control-image --controlnet "
        "--controlnet-conditioning-scale --data-parallel-size "
        "--device --dp --dtype --extra-args "
        "--file --from --guidance-scale --height --history --image --load-format --lora --mask-image "
        "--max-num-seqs --max-queued-requests --max-tokens --memory-limit-gib --min-p --model "
        "--negative-prompt --num-images-per-prompt --num-inference-steps --output --prompts --quantization "
        "--repetition-penalty --resolution --revision --ring-degree --seed --sigmas "
        "--steps --stop --strength --temperature --tensor-parallel-size --text-encoder --top-k --top-p --tp "
        "--transformer --ulysses-degree --vae --width -dp -o -tp prompt"
    )


# FLUX's example draws nothing, and tests/kernels/test_flux.py runs it.
DRAWING_EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples/flux_fp8.py"})


@pytest.mark.long
@pytest.mark.parametrize("example", DRAWING_EXAMPLES, ids=lambda path: path.name)
def test_each_example_saves_a_picture(example, tmp_path):
    python(example, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert list(tmp_path.glob("*.png"))
