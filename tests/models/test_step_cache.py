"""Skipping denoising steps whose velocity can be predicted."""

import torch

import omni_rt
from omni_models.diffusion.step_cache import StepCache
from omni_platforms.collectives import ProcessGroup
from pictures import assert_same_image

NUM_STEPS = 20


def run(threshold, slopes, world=None, unguided_from=NUM_STEPS):
    """Latents grow by 1 a step, and each branch's velocity is 100 + slope * latents.

    Returns the steps that were computed, and every step's velocities.
    """
    cache = StepCache(threshold, NUM_STEPS, world or ProcessGroup())
    computed = []
    results = []
    for step in range(NUM_STEPS):
        latents = torch.full((3, 2), float(step))
        step_slopes = slopes if step < unguided_from else slopes[:1]
        velocities = cache.lookup(step, latents, num_branches=len(step_slopes))
        if velocities is None:
            computed.append(step)
            velocities = torch.stack([100 + slope * latents for slope in step_slopes])
            cache.update(latents, velocities)
        results.append(velocities)
    assert cache.num_skipped == NUM_STEPS - len(computed)
    return computed, results


def test_it_skips_until_the_predicted_change_adds_up_to_the_threshold():
    computed, results = run(0.025, [1])  # a step moves the velocity by just under 0.01
    assert computed == [0, 1, 2, 5, 8, 11, 14, 17, 19]
    assert [result.mean().item() for result in results] == list(range(100, 120))


def test_the_fastest_branch_decides_and_each_keeps_its_own_offset():
    computed, results = run(0.05, [0, 4])
    assert computed[:5] == [0, 1, 2, 4, 6]
    assert results[3][:, 0, 0].tolist() == [101, 109]


def test_a_step_with_other_branches_than_the_last_is_computed():
    computed, _ = run(1e9, [1, 1], unguided_from=7)
    assert computed == [0, 1, 2, 7, 19]


def test_ranks_follow_the_first():
    class FirstRankNeverSkips(ProcessGroup):
        def broadcast(self, x, source):
            return torch.full_like(x, torch.inf)

    computed, _ = run(1e9, [1], FirstRankNeverSkips(rank=1, size=2))
    assert len(computed) == NUM_STEPS


def test_in_every_family(family, monkeypatch):
    # Images that share a step are rounded differently from a lone one.
    monkeypatch.setattr("omni_models.request.batching.MAX_IMAGES_PER_STEP", 1)
    request = family.request | {"num_inference_steps": 10, "num_images_per_prompt": 2}
    with omni_rt.Engine(family.checkpoint, device="cpu") as engine:
        exact = engine.generate(**request, cache_threshold=None)
        strict = engine.generate(**request, cache_threshold=1e-9)
        loose = engine.generate(**request, cache_threshold=1e9)
        second_alone = engine.generate(**loose.request | {"seed": loose.seed + 1, "num_images_per_prompt": 1})
        monkeypatch.undo()
        batched = engine.generate(**request, cache_threshold=1e9)

    assert strict.images == exact.images
    assert strict.skipped_steps == 0
    assert loose.images != exact.images
    assert loose.skipped_steps >= 10
    assert loose.skipped_steps == 2 * second_alone.skipped_steps
    assert second_alone.images == loose.images[1:]
    assert batched.skipped_steps == loose.skipped_steps
    assert_same_image(batched.images[1], second_alone.images[0])
