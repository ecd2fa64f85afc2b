"""Each family in each mode, within the memory of a card that would use it. Choose one with `-k glm-int4`."""

from typing import NamedTuple

import pytest
import torch

import omni_rt
from full_size_checkpoint import EDITOR, GENERATOR, WORDS, folder_of
from full_size_files import GGUF_FILES, INT8_FILES, paths_in
from full_size_folders import folder_for
from internals import budget_of
from lora_files import write_lora
from pictures import scene
from soak import Requests, soak, submit_if_it_fits

MAX_SOAK_SECONDS = 330  # With loading and the last requests, a soak then ends within eight minutes.
MAX_INPUT_IMAGES = 4  # Qwen-Image 2.1 takes 10, but caches 2 GiB for each, so they do not fit a small card.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Family(NamedTuple):
    model: str
    max_prompt_tokens: int
    max_side: int
    num_requests: int


FAMILIES = {  # Qwen-Image's requests are shared between its two folders
    "qwen_draws": Family(f"Qwen/{GENERATOR}", 2048, 2000, 32),
    "qwen_edits": Family(f"Qwen/{EDITOR}", 2048, 1500, 32),
    "qwen21": Family("Qwen/Qwen-Image-2.1", 2048, 2000, 60),
    "glm": Family("zai-org/GLM-Image", 2048, 1300, 60),
    "bagel": Family("ByteDance-Seed/BAGEL-7B-MoT", 8192, 1024, 60),
}
FOLDER_MODES = ("fp8", "int4")  # The other modes start from dummy weights.
TAKE_FILES = ("qwen_draws", "qwen_edits")  # Only these have full-size single files.
FILES = {"gguf": GGUF_FILES, "convrot": INT8_FILES}
LIMITS_GIB = {"fp8": 22, "int8": 22, "int4": 11, "gguf": 15, "convrot": 22}
GLM_INT4_LIMIT_GIB = 7
PARTS = [(name, mode) for name in FAMILIES for mode in LIMITS_GIB if mode not in FILES or name in TAKE_FILES]


@pytest.fixture(scope="module", params=PARTS, ids="-".join)
def part(request):
    return request.param


@pytest.fixture(scope="module")
def family(part):
    name, _ = part
    return FAMILIES[name]


@pytest.fixture(scope="module")
def options(part, family):
    _, mode = part
    options = {"model": family.model, "load_format": "dummy"}
    if mode in FOLDER_MODES:
        options = {"model": folder_for(family.model)}
    options |= paths_in(folder_of("."), FILES[mode]) if mode in FILES else {"quantization": mode}
    options["memory_limit_gib"] = GLM_INT4_LIMIT_GIB if part == ("glm", "int4") else LIMITS_GIB[mode]
    return options


@pytest.fixture(scope="module")
def engine(options):
    with omni_rt.Engine(**options) as engine:
        yield engine


@pytest.fixture(scope="module")
def loras(engine, tmp_path_factory):
    """One on every layer of the blocks, as Lightning's is, and a small one on attention."""
    if not engine._core.model.supports_lora:
        return []
    folder = tmp_path_factory.mktemp("loras")
    paths = []
    for rank, pattern in [(64, "transformer_blocks"), (8, ".attn.")]:
        lora = {
            name: (
                torch.randn(rank, in_features).bfloat16() / in_features**0.5,
                torch.randn(out_features, rank).bfloat16() / 100,
            )
            for name, (out_features, in_features) in engine._core.model.adaptable_shapes.items()
            if pattern in name and "_mod" not in name
        }
        paths.append(str(write_lora(folder / f"{rank}.safetensors", lora)))
    return paths


@pytest.fixture
def requests(engine, family, loras):
    return Requests(engine._core.model, family.max_prompt_tokens, family.max_side, loras)


def test_a_small_request_runs_after_large_ones(engine, caplog):
    """Their graphs leave the memory in pieces."""

    def submit(num_words, num_images, image_size, size):
        images = [scene(*image_size)] * min(num_images, engine._core.model.input_image_counts[-1]) or None
        width, height = (min(side, engine._core.model.max_side) for side in size)
        prompt = " ".join((2 * WORDS)[:num_words])
        return engine.submit(prompt, image=images, width=width, height=height, num_inference_steps=3)

    first = [
        (66, 2, (1929, 988), (768, 320)),
        (75, 2, (1195, 1029), (960, 1216)),
        (13, 1, (647, 1233), (512, 832)),
    ]
    for job in [submit(*request) for request in first]:
        job.result()
    assert submit(10, 1, (713, 1290), (448, 864)).result().images[0].size == (448, 864)
    assert "ran out of memory" not in caplog.text


def kinds_of_request(requests):
    """Each makes one term of the estimate the largest."""
    model = requests.model
    longest = "7" * requests.max_prompt_tokens
    fewest = requests.input_images(min(model.input_image_counts)) or None
    most = requests.input_images(min(max(model.input_image_counts), MAX_INPUT_IMAGES)) or None
    small = {"prompt": "a", "image": fewest, "width": 256, "height": 256, "num_inference_steps": 3}
    kinds = {
        "plain": small | {"width": 1024, "height": 1024},
        "tiny": small | {"width": 32, "height": 32, "guidance_scale": 1},
        "long prompt": small | {"prompt": longest},
        "many pictures": small | {"num_images_per_prompt": 5},
    }
    if most:
        kinds["most sources"] = small | {"image": most}
        kinds["mask"] = small | {
            "image": scene(900, 700),
            "mask_image": scene(900, 700).convert("1", dither=0),
        }
    if "negative_prompt" in model.features:
        kinds["long negative prompt"] = small | {"negative_prompt": longest, "guidance_scale": 4}
    else:
        kinds["quoted prompt"] = small | {"prompt": f'"{"7" * 2040}"'}
    if requests.loras:
        kinds["adapters"] = kinds["plain"] | {"lora": requests.loras}
    if "text" in model.outputs:
        thought = {"max_tokens": 8, "extra_args": {"think": True, "cfg_img_scale": 2}}
        kinds["third branch"] = kinds["plain"] | thought
        kinds["answer"] = {"prompt": "a", "image": most, "output": "text", "max_tokens": 8}
    return kinds


def test_estimates_cover_the_measured_peak(engine, requests, monkeypatch):
    budget = budget_of(engine)
    allocated_before = []
    too_low = []
    prepare = budget.prepare

    def prepare_and_start_measuring(workspace):
        prepare(workspace)
        budget.drop_caches()
        torch.cuda.reset_peak_memory_stats()
        allocated_before.append(torch.cuda.memory_allocated())

    monkeypatch.setattr(budget, "prepare", prepare_and_start_measuring)
    for kind, request in kinds_of_request(requests).items():
        engine.generate(**request)
        # A graph's memory stays in its pool, where it does not count as allocated.
        segments = torch.cuda.memory_snapshot()
        graphs = sum(segment["total_size"] for segment in segments if any(segment["segment_pool_id"]))
        peak = torch.cuda.max_memory_allocated() - allocated_before[-1] + graphs
        estimate = budget._workspace.total
        print(f"\n{kind}: {peak >> 20} MiB ({graphs >> 20} in graphs), estimated {estimate >> 20}", end="")
        if peak > estimate:
            too_low.append(kind)
    assert not too_low


def test_soak(engine, options, family, requests, caplog):
    outcomes, peak = soak(engine, requests, family.num_requests, MAX_SOAK_SECONDS)
    print(f"\n{dict(outcomes)}; peak {peak:.2f} GiB; {caplog.text.count('ran out of memory')} started again")
    assert outcomes["cancelled"] > 0
    assert outcomes["finished"] > family.num_requests / 2
    assert peak <= options["memory_limit_gib"]


def test_the_largest_that_fits(engine, options, requests, caplog):
    counts = engine._core.model.input_image_counts
    num_images = counts[-1] if counts[0] else 0  # an editor gets all that it takes
    jobs = (submit_if_it_fits(engine, request) for request in requests.largest(num_images))
    result = next(filter(None, jobs)).result()
    stages = {stage: round(seconds, 1) for stage, seconds in result.stage_durations.items()}
    print(
        f"\n{result.images[0].size} from {num_images} images: peak {result.peak_memory_mb:.0f} MiB; {stages}"
    )
    print(caplog.text.count("ran out of memory"), "started again")
    assert result.peak_memory_mb <= 1024 * options["memory_limit_gib"]
