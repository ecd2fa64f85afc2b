"""The cases that Bagel's authors' code was recorded on, as our requests."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

FOLDER = Path(__file__).parent / "bagel"
CHECKPOINT = FOLDER / "checkpoint"
RECORDED = json.loads((FOLDER / "cases.json").read_text())
CASES = {case["name"]: case for case in RECORDED["cases"]}
UNSHRUNK = [
    name for name, case in CASES.items() if case["transforms"]["vae"][0] == 1024 and name != "text_sampled"
]
OPTIONS = {"cfg_text_scale": "guidance_scale", "num_timesteps": "num_inference_steps"}


@cache
def tensors():
    return load_file(FOLDER / "expected.safetensors")


def request_of(case):
    request = {"prompt": case["inputs"][-1]["text"], "seed": case["seed"], "output": case["output"]}
    request["image"] = [FOLDER / given["image"] for given in case["inputs"] if "image" in given] or None
    request["extra_args"] = {"think": case["think"]}
    for name, value in case["params"].items():
        if name == "max_length":
            request["max_tokens"] = value - 1
        elif name in ("height", "width", "temperature", *OPTIONS):
            request[OPTIONS.get(name, name)] = value
        elif name != "do_sample":
            request["extra_args"][name.replace("timestep_", "flow_")] = value
    return request


def as_stored(case, name, got):
    """Thinned as the recorded tensor is, and that tensor."""
    assert list(got.shape) == case["tensors"][name]["shape"], name
    steps = case["tensors"][name].get("step", [1])
    return got[tuple(slice(None, None, step) for step in steps)].cpu(), tensors()[f"{case['name']}/{name}"]


def assert_recorded_result(case, result):
    assert result.text == case["expected"].get("text")
    assert result.finish_reason == ("length" if case["expected"].get("stop") == "max_length" else "stop")
    assert len(result.images) == (case["output"] == "image")
    for picture in result.images:
        got, expected = as_stored(case, "image", torch.tensor(np.array(picture)))
        differences = (got.int() - expected).abs()
        assert differences.max() <= 1 and differences.bool().float().mean() <= 0.01
