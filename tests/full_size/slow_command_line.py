"""The command line on full-size folders, as a user runs it, against diffusers on the same folders."""

import gc
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from full_size_checkpoint import EDITOR, GENERATOR, WORDS, folder_of
from omni_bench.families import family_of
from omni_bench.peers.diffusers import level_differences, psnr
from omni_models.families.registry import open_model
from omni_models.runtime.context import RuntimeContext
from omni_platforms import choose_devices, platform_of
from pictures import scene

SEED, STEPS = 1, 4
AGREEMENT_DB = 30
PROMPTS = {  # the one that is drawn, and another
    GENERATOR: ("a tea house at dusk", "a red fox in snow"),
    EDITOR: (" ".join(WORDS), " ".join(reversed(WORDS))),
}


@pytest.fixture(scope="module", params=[GENERATOR, EDITOR])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def input_images(name):
    return [scene(1195, 829)] if name == EDITOR else []


@pytest.fixture(scope="module")
def references(name, input_images):
    """diffusers' pictures of both prompts, in bfloat16."""
    platform = platform_of(choose_devices(None)[0])
    family = family_of(open_model(str(folder_of(name))))
    pipeline = family.their_pipeline(
        replace(RuntimeContext.for_cpu(), platform=platform, dtype=torch.bfloat16)
    )
    options = {"image": input_images, "seed": SEED, "num_inference_steps": STEPS}
    requests = [family.model.resolve(options | {"prompt": prompt})[0] for prompt in PROMPTS[name]]
    images = [family.their_image(pipeline, request.options()) for request in requests]
    del pipeline
    gc.collect()
    platform.release_memory()
    return images


@pytest.fixture
def generate(name, input_images, references, tmp_path):
    def run(*flags):
        """The PSNR against each of the references, and the peak memory in GiB."""
        command = [sys.executable, "-m", "omni_rt", "generate", PROMPTS[name][0], "--model", folder_of(name)]
        command += ["--seed", str(SEED), "--steps", str(STEPS), "-o", tmp_path / "out.png", *flags]
        for image in input_images:
            image.save(tmp_path / "source.png")
            command += ["--image", tmp_path / "source.png"]
        ended = subprocess.run(command, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        assert "ran out of memory" not in ended.stderr
        image = Image.open(tmp_path / "out.png")
        assert np.asarray(image).std() > 20, "a flat picture would prove nothing"
        same, other = (psnr(level_differences(image, reference)) for reference in references)
        print(f"\n{name} {' '.join(flags)}: {same:.1f} dB, and {other:.1f} against another prompt")
        print(ended.stderr.splitlines()[-1])
        return same, other, float(re.search(r"peak memory ([\d.]+) GiB", ended.stderr)[1])

    return run


def test_bfloat16_agrees_with_diffusers_and_another_prompt_does_not(generate):
    same, other, _ = generate()
    assert other < AGREEMENT_DB <= same


@pytest.mark.parametrize("quantization", ["fp8-all", "int8"])
def test_8_bits_draw_their_own_prompt(generate, quantization):
    same, other, _ = generate("--quantization", quantization)
    assert same > other + 3


def test_fp8_draws_its_own_prompt_within_22_gib(generate):
    same, other, peak = generate("--quantization", "fp8", "--memory-limit-gib", "22")
    assert same > other + 3
    assert peak <= 22
