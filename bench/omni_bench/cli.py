"""`python -m omni_rt.bench`. The measuring modules import slowly, so each command brings its own."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_models.context import Context
from omni_models.errors import RequestError
from omni_platforms import platform_of
from omni_rt.flags import run_app, with_flags
from omni_rt.launch import launched_ranks
from omni_rt.options import EngineOptions
from omni_rt.plan import Plan

from .ours import denoiser_config
from .report import Report
from .workload import GuidedStep

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

ModelName = Annotated[str, typer.Option(help="A hub id, a folder, or 'demo'.")]
Sides = Annotated[list[int] | None, typer.Option("--side", help="A square picture's side; may be repeated.")]
JsonPath = Annotated[Path | None, typer.Option("--json", help="Default: bench-COMMAND.json.")]


class Setup:
    """What every command starts from."""

    def __init__(
        self, command: str, model: str, sides: list[int] | None, json: Path | None, options: dict[str, Any]
    ) -> None:
        if launched_ranks() > 1:
            raise RequestError("run the benchmark without torchrun: it starts its own workers")
        plan = Plan.make(model, options)
        if plan.layout.ranks > 1 and command not in ("model", "parity"):
            raise RequestError(f"`{command}` measures one device, so it takes no parallel sizes")
        self.model, self.checkpoint = plan.model, plan.model.checkpoint
        self.options = {"model": model, **options}
        requests = [{"height": side, "width": side} for side in sides] if sides else [{}]
        sides = [plan.model.resolve({"prompt": "", **request})[0].height for request in requests]
        self.steps = [GuidedStep(denoiser_config(self.checkpoint), side) for side in sides]
        device = plan.devices[0]
        self.context = Context(platform_of(device), plan.dtype, plan.choose_attention(device))
        self.report = Report(json or Path(f"bench-{command}.json"), self.context.platform)


@app.callback(invoke_without_command=True)
def default(invocation: typer.Context) -> None:
    """Measure omni_rt beside this device's limits and diffusers. With no command: `model` on the demo."""
    if invocation.invoked_subcommand is None:
        model_command(steps=16, compiled=False)


@app.command("kernels")
@with_flags(engine=EngineOptions)
def kernels_command(
    model: ModelName = "demo",
    sides: Sides = None,
    seconds: Annotated[float, typer.Option(help="How long to run each measurement.", min=0)] = 0.5,
    json: JsonPath = None,
    **options: Any,
) -> None:
    """Each kernel at the model's shapes, beside plain torch and the device's ceilings."""
    from . import kernels

    setup = Setup("kernels", model, sides, json, options)
    with setup.context.platform.activated():
        kernels.run(setup.steps, setup.context, seconds, setup.report)


@app.command("model")
@with_flags(engine=EngineOptions)
def model_command(
    model: ModelName = "demo",
    sides: Sides = None,
    steps: Annotated[int, typer.Option(help="Denoising steps a request.", min=1)] = 50,
    repeats: Annotated[int, typer.Option(help="Requests at each size.", min=1, max=20)] = 2,
    peer_steps: Annotated[int, typer.Option(help="Timed steps of diffusers; 0 leaves it out.", min=0)] = 10,
    compiled: Annotated[bool, typer.Option(help="Also time diffusers under torch.compile.")] = True,
    json: JsonPath = None,
    **options: Any,
) -> None:
    """Whole guided requests, beside the floor and diffusers."""
    from . import model as benchmark

    warnings.filterwarnings("ignore", "this model does not know")  # the prompts are only digits
    setup = Setup("model", model, sides, json, options)
    counts = {"denoising_steps": steps, "repeats": repeats, "peer_steps": peer_steps}
    with setup.context.platform.activated():
        benchmark.run(
            setup.checkpoint,
            setup.options,
            setup.steps,
            setup.context,
            setup.report,
            **counts,
            compiled=compiled,
        )


@app.command("parity")
@with_flags(engine=EngineOptions)
def parity_command(
    model: ModelName = "demo",
    prompt: str = "a red circle on a blue background",
    side: Annotated[int, typer.Option(help="The picture's side.")] = 256,
    steps: Annotated[int, typer.Option(help="Denoising steps.", min=2)] = 8,
    json: JsonPath = None,
    **options: Any,
) -> None:
    """Compare our results with diffusers'. Exits with 1 if they differ by more than rounding."""
    from . import parity

    setup = Setup("parity", model, [side], json, options)
    side = setup.steps[0].side
    request = {**setup.options, "height": side, "width": side, "num_inference_steps": steps}
    if not parity.run(setup.checkpoint, prompt, request, setup.context, setup.report):
        raise typer.Exit(1)


@app.command("load")
@with_flags(engine=EngineOptions)
def load_command(
    model: ModelName = "demo",
    scratch: Annotated[
        Path | None, typer.Option(help="Where to write the copy (38 GiB at real size).", exists=True)
    ] = None,
    json: JsonPath = None,
    **options: Any,
) -> None:
    """Write the model's denoiser to disk, and time loading it beside diffusers."""
    from . import load

    setup = Setup("load", model, None, json, options)
    load.run(setup.checkpoint, scratch, setup.context, setup.report)


@app.command("projection")
@with_flags(engine=EngineOptions)
def projection_command(
    model: ModelName = "demo",
    side: Annotated[int | None, typer.Option(help="The picture's side.")] = None,
    link_gb_s: Annotated[float, typer.Option(help="GB/s that a rank sends in a collective.", min=0.01)] = 300,
    latency_us: Annotated[float, typer.Option(help="Fixed cost of a collective.", min=0)] = 15,
    json: JsonPath = None,
    **options: Any,
) -> None:
    """Project each layout's step time on 2, 4 and 8 devices from one rank's work on this one."""
    from . import projection

    setup = Setup("projection", model, None if side is None else [side], json, options)
    with setup.context.platform.activated():
        projection.run(
            setup.model,
            setup.steps[0],
            setup.context,
            setup.report,
            link_gb_s=link_gb_s,
            latency_us=latency_us,
        )


def main() -> None:
    run_app(app, "python -m omni_rt.bench")
