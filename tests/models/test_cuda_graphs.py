"""CUDA graphs: when one is captured, and that replaying it changes no result."""

from dataclasses import replace

import pytest
import torch

import omni_rt
from capturing_cpu import CapturingCpu, capture_on_the_cpu
from internals import FIRST_GPU, budget_of, disable_graph_capture, record_calls, tp_rank_context
from marks import GPU
from omni_models.runtime.context import RuntimeContext
from omni_models.runtime.graph_runner import MAX_GRAPHS, CUDAGraphRunner
from omni_platforms import platform_of
from pictures import scene
from tiny_checkpoint import SMALL
from tiny_glm import EDIT


@pytest.fixture
def context():
    return RuntimeContext(CapturingCpu(), torch.float32, "triton")


def copy_into(x, into):
    return into.copy_(x)


def test_graphs_are_keyed_by_shape_and_bounded(context):
    multiply = CUDAGraphRunner(lambda pair: pair[0] * pair[1], context)
    results = [multiply((torch.full((2,), value), 2)) for value in (1, 2, 3)]
    assert [result.tolist() for result in results] == [[2, 2], [4, 4], [6, 6]]
    assert context.platform.num_captures == 1

    # Other shapes push the first graph out, so it is captured again.
    for size in range(3, 3 + MAX_GRAPHS):
        multiply((torch.ones(size, dtype=torch.int64), 2))
    multiply((torch.full((2,), 1), 2))
    assert context.platform.num_captures == MAX_GRAPHS + 2


def test_a_python_float_is_refused_since_each_value_would_need_a_graph(context):
    scale = CUDAGraphRunner(torch.mul, context)
    with pytest.raises(TypeError, match=r"pass 0\.5 as a tensor"):
        scale(torch.ones(2), 0.5)
    assert scale(torch.ones(2), torch.tensor(0.5)).tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("is_crowded", "holds_a_step", "num_captures"), [(True, True, 4), (True, False, 2), (False, True, 2)]
)
def test_on_a_crowded_device_a_large_graph_replaces_the_older_ones(
    context, is_crowded, holds_a_step, num_captures
):
    context.budget.is_crowded = is_crowded
    negate = CUDAGraphRunner(torch.neg, context, holds_a_step=holds_a_step)
    for size in (1, 1, 2, 2, 1, 2):
        assert negate(torch.ones(size)).tolist() == size * [-1]
    assert context.platform.num_captures == num_captures


def test_a_keyword_tensor_is_used_in_place(context):
    store = CUDAGraphRunner(copy_into, context)
    first, second = torch.zeros(2, 1)
    for value, into in [(1, first), (2, first), (3, second)]:
        store(torch.full((1,), value), into=into)
    assert first.item() == 2
    assert second.item() == 3
    assert context.platform.num_captures == 2


@pytest.mark.parametrize(("num_ranks", "num_captures"), [(1, 1), (2, 2)])
@torch.inference_mode()
def test_ranks_capture_alike_wherever_their_allocators_put_a_new_tensor(num_ranks, num_captures):
    context = replace(tp_rank_context(0, num_ranks), platform=CapturingCpu(), attention_backend="triton")
    store = CUDAGraphRunner(copy_into, context)
    memory = bytearray(8)
    for _ in range(2):
        cache = torch.frombuffer(memory, dtype=torch.float32)  # a new tensor, at the old address
        store(torch.ones(1), into=cache[1:])
        store(torch.ones(1), into=cache[1:])
    assert context.platform.num_captures == num_captures


def test_prompts_in_one_bucket_share_a_graph(tiny, engine, monkeypatch):
    eager = {length: engine.generate("7" * length, **SMALL).images for length in (1, 9, 21)}
    platform = capture_on_the_cpu(monkeypatch)
    with omni_rt.Engine(tiny, device="cpu") as replaying:
        for length, expected in eager.items():
            assert replaying.generate("7" * length, **SMALL).images == expected
        assert platform.num_captures == 2  # the prompt encoder and the denoiser
        replaying.generate("7" * 22, **SMALL)
        assert platform.num_captures == 3


def test_a_graph_that_does_not_fit_is_done_without_and_tried_again(tiny, engine, monkeypatch):
    expected = engine.generate("x", **SMALL).images
    platform = capture_on_the_cpu(monkeypatch)
    capture = platform.capture
    num_failures = 0

    def run_out_of_memory_twice(function):
        nonlocal num_failures
        if num_failures < 2:
            num_failures += 1
            raise torch.OutOfMemoryError
        return capture(function)

    monkeypatch.setattr(platform, "capture", run_out_of_memory_twice)
    with omni_rt.Engine(tiny, device="cpu") as short_of_memory:
        assert short_of_memory.generate("x", **SMALL).images == expected
        assert platform.num_captures == 0
        assert short_of_memory.generate("x", **SMALL).images == expected
        assert platform.num_captures == 2


def test_the_prompt_encoder_replays_all_but_long_prompts(tiny, monkeypatch):
    platform = capture_on_the_cpu(monkeypatch, with_denoiser=False)
    template_tokens = 34 + 5
    captures_so_far = []
    with omni_rt.Engine(tiny, device="cpu") as engine:
        for num_tokens in (template_tokens, 128, 129, 512, 513):
            engine.generate("7" * (num_tokens - template_tokens), **SMALL)  # a digit is one token
            captures_so_far.append(platform.num_captures)
    assert captures_so_far == [1, 1, 2, 3, 3]


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_replayed_encoder_sees_each_edits_own_input_image(tiny_editors, device, monkeypatch):
    if device == "cpu":
        capture_on_the_cpu(monkeypatch, with_denoiser=False)
    request = SMALL | {"prompt": "an edit", "num_inference_steps": 1}
    with omni_rt.Engine(tiny_editors["2511"], device=device) as engine:
        expected = engine.generate(image=scene(64, 96, 0), **request).images
        budget_of(engine).drop_caches()
        engine.generate(image=scene(96, 64, 1), **request)
        assert engine.generate(image=scene(64, 96, 0), **request).images == expected


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_copy_waits_for_the_device_until_the_first_step_is_queued(tiny):
    def on_progress(progress):
        if progress.stage == "denoise":
            torch.cuda.set_sync_debug_mode("default")

    with omni_rt.Engine(tiny) as engine:
        expected = engine.generate("a prompt", **SMALL).images
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert engine.generate("a prompt", **SMALL, on_progress=on_progress).images == expected
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "triton"])
def test_graphs_give_the_eager_images(tiny, backend, monkeypatch):
    lengths_and_widths = [(3, 80), (17, 80), (40, 80), (9, 32), (1, 80)]
    requests = [SMALL | {"prompt": "7" * length, "width": width} for length, width in lengths_and_widths]

    def generate_all():
        with omni_rt.Engine(tiny, attention_backend=backend) as engine:
            return [engine.generate(**request).images[0].tobytes() for request in requests]

    replayed = generate_all()
    disable_graph_capture(monkeypatch)
    assert replayed == generate_all()


@pytest.mark.gpu
def test_graphs_give_the_eager_tokens_and_edits(tiny_glm, monkeypatch):
    sampled = EDIT | {"temperature": 1, "repetition_penalty": 1.2}
    requests = [sampled | {"image": scene(64, 96, seed), "seed": seed} for seed in range(3)]
    requests += [sampled | {"num_images_per_prompt": 3}, requests[0]]

    def generate_all():
        with omni_rt.Engine(tiny_glm) as engine:
            return [engine.generate(**request).images for request in requests]

    replayed = generate_all()
    disable_graph_capture(monkeypatch)
    assert replayed == generate_all()
    assert replayed[0] == replayed[-1]


@pytest.mark.gpu
def test_concurrent_work_in_a_graph_waits_for_what_came_before_and_is_waited_for():
    platform = platform_of(FIRST_GPU)
    x = torch.zeros(1, device=FIRST_GPU)
    streams = []

    def slowly_add(x, value):
        streams.append(torch.cuda.current_stream())
        torch.cuda._sleep(10**7)
        return x + value

    def work():
        first = slowly_add(x, 1)
        main, side = platform.run_concurrently(lambda: first + 10, lambda: slowly_add(first, 100))
        return main + side

    replay, out = platform.graph_capture()(work)
    assert streams[0] != streams[1]
    for value in (1, 2):
        x.fill_(value)
        replay()
        assert out.item() == 2 * (value + 1) + 110


@pytest.mark.gpu
def test_an_error_in_concurrent_work_is_what_a_capture_raises():
    platform = platform_of(FIRST_GPU)
    x = torch.zeros(1, device=FIRST_GPU)

    def run_out_of_memory():
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        platform.graph_capture()(lambda: platform.run_concurrently(run_out_of_memory, lambda: x + 1))


@pytest.mark.parametrize(("tp_size", "side_rows", "count"), [(1, 96, 1), (1, 2048, 0), (2, 96, 0)])
def test_only_few_rows_without_collectives_run_concurrently(tp_size, side_rows, count, monkeypatch):
    context = tp_rank_context(0, tp_size)
    calls = record_calls(monkeypatch, type(context.platform), "run_concurrently", lambda call: None)
    assert context.run_concurrently(lambda: "main", lambda: "side", side_rows) == ("main", "side")
    assert len(calls) == count
