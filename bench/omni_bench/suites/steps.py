"""The `steps` command: what `cfg_interval` takes off a guided step's time, and what a ControlNet adds."""

from statistics import median
from typing import Any

from PIL import Image

import omni_rt
from omni_bench.measure.workload import guided_request, noise_images
from omni_models.diffusion.guidance import guided_steps

from .setup import Setup, ignore_unknown_words

NUM_ROUNDS = 3
GUIDANCE_SCALE = 4


def _cases(setup: Setup, request: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The options of each case, by its name. The first is what the others are compared with."""
    model = setup.plan.model
    sigmas = model.schedule(model.resolve(request)[0]).sigmas
    first_half = (sigmas[len(sigmas) // 2], 1.0)
    is_guided = guided_steps(sigmas, first_half)
    every_step = {"extra_args": {"cfg_interval": (0.0, 1.0)}}  # Bagel's default leaves some out.
    cases = {
        "guided": every_step,
        f"cfg_interval guides {sum(is_guided)} of {len(is_guided)}": {
            "extra_args": {"cfg_interval": first_half}
        },
    }
    if "controlnet" in model.features:
        size = setup.steps[0].size
        control: dict[str, Any] = {"control_image": noise_images(size, 1)[0]}
        if "control_mask" in model.features:
            control["mask_image"] = Image.new("L", size, "white")
        cases["controlled"] = every_step | control
    return cases


def _step_ms(engine: omni_rt.Engine, options: dict[str, Any]) -> float:
    stages: list[str] = []
    result = engine.generate(**options, on_progress=lambda progress: stages.append(progress.stage))
    return 1e3 * result.stage_durations["denoise"] / stages.count("denoise")


def run(setup: Setup, *, num_steps: int) -> None:
    ignore_unknown_words()
    step = setup.steps[0]
    request = guided_request(step, num_steps)
    if step.num_branches == 1:  # Qwen-Image 2.1 is unguided by default.
        request["guidance_scale"] = GUIDANCE_SCALE
    cases = _cases(setup, request)

    times: dict[str, list[float]] = {name: [] for name in cases}
    with omni_rt.Engine(**setup.engine_options) as engine:
        for options in cases.values():
            engine.generate(**request | options)  # This compiles the kernels and captures the graphs.
        # The cases take turns, so that a device that slows as it warms favours none.
        for _ in range(NUM_ROUNDS):
            for name, options in cases.items():
                times[name].append(_step_ms(engine, request | options))
    rows = [
        {
            "steps": name,
            "step_ms": median(times[name]),
            "vs_guided": median(times[name]) / median(times["guided"]),
        }
        for name in cases
    ]
    setup.report.add(f"The mean step at {step.label}", rows)
