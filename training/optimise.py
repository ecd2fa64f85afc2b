"""The training loop that both stages share."""

import math
import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn


def optimise(
    parameters: Iterable[nn.Parameter], loss_at: Callable[[int], Tensor], steps: int, rate: float
) -> None:
    weights = list(parameters)
    optimiser = torch.optim.AdamW(weights, rate, betas=(0.9, 0.97), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min(1, (step + 1) / 100) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    started, losses = time.perf_counter(), []
    for step in range(steps):
        with torch.autocast(weights[0].device.type, torch.bfloat16):
            loss = loss_at(step)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        schedule.step()
        losses.append(loss.detach())
        if (step + 1) % max(1, steps // 20) == 0:
            elapsed = time.perf_counter() - started
            print(
                f"step {step + 1}/{steps}  loss {torch.stack(losses).mean():.4f}  {elapsed:.0f} s", flush=True
            )
            losses.clear()
