"""`omni-rt ui`: a tab in the browser for each thing that the model can do."""

import signal
import threading
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image, ImageChops

from omni_models.errors import EngineError, RequestError

from .flags import messages
from .results import Result
from .server.run import Cancelled, Run
from .server.service import Service
from .server.settings import Settings

DEFAULT_PORT = 7860
PREVIEWS = 7
PANE_HEIGHT = 420
KEEP_FILES_SECONDS = 3600

Values = dict[Any, Any]  # by component


def _painted(canvas: dict[str, Any] | None, others: list[str] | None) -> dict[str, Any]:
    if not canvas or canvas["background"] is None:
        # The canvas stays empty, without a word, when the browser cannot decode a file.
        raise RequestError("add a picture to edit, as PNG, JPEG or WebP")
    mask = Image.new("L", canvas["background"].size)
    for layer in canvas["layers"]:
        mask = ImageChops.lighter(mask, layer.getchannel("A").point(lambda alpha: 255 * (alpha > 0)))
    sources = [canvas["background"], *(Path(path).read_bytes() for path in others or [])]
    return {"image": sources, "mask_image": mask if mask.getbbox() else None}


def _summary(result: Result, notes: list[str]) -> str:
    stages = [f"{stage} {seconds:.2f} s" for stage, seconds in result.stage_durations.items()]
    figures = " · ".join([f"seed {result.seed}", *stages, f"{result.peak_memory_mb / 1024:.1f} GiB"])
    cut = ["the text was cut at its most tokens"] if result.finish_reason == "length" else []
    return "\n".join([figures, *notes, *cut])


def _number(label: str, usual: float | None, step: float = 1) -> Any:
    return gr.Number(usual, label=label, step=step, precision=0 if step == 1 else None, min_width=80)


class Form:
    """A tab's inputs, and the request that they make."""

    def __init__(self, service: Service, title: str) -> None:
        self.output = "text" if title == "Ask" else "image"
        self._sources = self._add_sources(title, several=service.model.source_counts[-1] > 1)
        self.options = {"prompt": gr.Textbox(label="Prompt")}
        usual = service.plain_request(output=self.output)
        if title == "Draw":
            step, longest = service.model.side_multiple, service.model.longest_side
            with gr.Row():
                for side in ("width", "height"):
                    self.options[side] = gr.Slider(
                        step, longest, getattr(usual, side), step=step, label=side.title()
                    )
        with gr.Row():
            if self.output == "image":
                self.options["num_inference_steps"] = _number("Steps", usual.num_inference_steps)
                self.options["guidance_scale"] = _number("Guidance", usual.guidance_scale, 0.5)
            else:
                self.options["max_tokens"] = _number("Most tokens", usual.max_tokens)
                self.options["temperature"] = _number("Temperature", usual.temperature, 0.1)
            # Text, since a browser's numbers cannot hold every seed.
            self.options["seed"] = gr.Textbox(label="Seed", placeholder="random", min_width=80)
        if self.output == "image" and service.plain_request(output="image", guidance_scale=2).negative_prompt:
            self.options["negative_prompt"] = gr.Textbox(label="Negative prompt")
        if "think" in usual.extra_args:
            self.options["think"] = gr.Checkbox(usual.extra_args["think"], label="Think first")
        self.inputs = {*self._sources.values(), *self.options.values()}

    @staticmethod
    def _add_sources(title: str, several: bool) -> dict[str, Any]:
        picture: dict[str, Any] = {"type": "pil", "sources": ["upload", "clipboard"], "height": PANE_HEIGHT}
        if title == "Draw":
            return {}
        if title == "Ask":
            subject: Any = gr.Image(label="Picture, if any", **picture)
            # Undecoded, as Gradio shows nothing when it cannot read a file, and the engine says why.
            subject.preprocess = lambda upload: upload and Path(upload.path).read_bytes()
            return {"subject": subject}
        brush = gr.Brush(colors=[("#ff2d78", 0.6)], color_mode="fixed")
        label = "Paint what may change, or nothing"
        return {
            "canvas": gr.ImageEditor(
                label=label, format="png", brush=brush, layers=False, transforms=(), **picture
            ),
            "others": gr.File(label="More pictures", file_count="multiple", height=140, visible=several),
        }

    def read(self, values: Values) -> dict[str, Any]:
        options = {name: values[control] for name, control in self.options.items()}
        if "canvas" in self._sources:
            options |= _painted(values[self._sources["canvas"]], values[self._sources["others"]])
        elif (subject := values.get(self._sources.get("subject"))) is not None:
            options["image"] = [subject]
        if (seed := options["seed"].strip()).isdecimal():
            options["seed"] = int(seed)
        if "think" in options:
            options["extra_args"] = {"think": options.pop("think")}
        chosen = {name: value for name, value in options.items() if value not in (None, "")}
        return {"prompt": "", "output": self.output, **chosen}


class Tab:
    def __init__(self, service: Service, title: str) -> None:
        self._service = service
        self._runs: dict[Run, str | None] = {}  # to the browser session that waits for it
        with gr.Tab(title), gr.Row():
            with gr.Column():
                self._form = form = Form(service, title)
            with gr.Column():
                draws = form.output == "image"
                outputs = [
                    gr.Image(
                        label="Result",
                        format="png",
                        interactive=False,
                        buttons=["download"],
                        height=PANE_HEIGHT,
                        visible=draws,
                    ),
                    gr.Textbox(label="Thought", visible="think" in form.options)
                    if draws
                    else gr.Textbox(label="Answer", lines=12),
                    gr.Textbox(label="Status"),
                ]
                with gr.Row():
                    start, stop = gr.Button(title, variant="primary"), gr.Button("Stop")
        triggers = [start.click, form.options["prompt"].submit]
        gr.on(triggers, self._answer, form.inputs, outputs, show_progress="hidden", concurrency_limit=None)
        stop.click(self.stop)

    async def _answer(self, values: Values, request: gr.Request) -> AsyncIterator[tuple[Any, Any, str]]:
        """The picture, the text and the status, as they change."""
        try:
            run, written = await self._service.submit(self._form.read(values), PREVIEWS), ""
            self._runs[run] = request.session_hash
            try:
                yield None, written, "waiting"
                async for progress, preview in run.updates():
                    written += progress.text
                    yield (
                        preview or gr.skip(),
                        written,
                        f"{progress.stage} {progress.step} of {progress.total}",
                    )
                result = await run.result()
            finally:
                run.cancel()
                del self._runs[run]
            yield next(iter(result.images), None), result.text, _summary(result, run.notes)
        except (RequestError, EngineError) as error:
            yield gr.skip(), gr.skip(), "stopped" if isinstance(error, Cancelled) else f"error: {error}"

    async def stop(self, request: gr.Request) -> None:
        for run, session in self._runs.items():
            if session == request.session_hash:
                run.cancel()


def build_page(service: Service) -> Any:
    model, cleaning = service.model, (KEEP_FILES_SECONDS, KEEP_FILES_SECONDS)
    offered = {
        "Draw": 0 in model.source_counts,
        "Edit": model.source_counts[-1],
        "Ask": "text" in model.outputs,
    }
    with gr.Blocks(title="omni_rt", analytics_enabled=False, delete_cache=cleaning) as page:
        gr.Markdown(f"## omni_rt · `{service.settings.name}`\n{model.card.world}")
        for title in filter(offered.get, offered):
            page.unload(Tab(service, title).stop)
    return page


def serve(settings: Settings) -> None:
    with settings.listen(DEFAULT_PORT) as probe:  # Gradio's own advice on a busy port does not apply
        port = probe.getsockname()[1]
    service = Service(settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with closing(build_page(service)) as page, closing(service), suppress(KeyboardInterrupt):
        _, url, _ = page.launch(
            server_name=settings.host,
            server_port=port,
            share=False,
            ssr_mode=False,
            run_history=False,
            footer_links=[],
            max_file_size="32mb",
            prevent_thread_lock=True,
            quiet=True,
        )
        messages.print(f"{settings.name} is ready at {url.rstrip('/')}, after {service.start()}")
        threading.Event().wait()
