"""The training loop that both stages share."""

import math
import time
from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer


def optimise(
    parameters: Iterable[nn.Parameter],
    loss_at: Callable[[int], Tensor],
    steps: int,
    rate: float,
    matrices: Collection[nn.Parameter] = (),
) -> None:
    """Muon for those of the parameters that are in `matrices`, and AdamW for the rest."""
    weights, for_muon = list(parameters), set(matrices)
    others = [weight for weight in weights if weight not in for_muon]
    optimisers: list[Optimizer] = [AdamW(others, rate, betas=(0.9, 0.97), weight_decay=0.01, fused=True)]
    if matrices:
        optimisers.append(Muon(matrices, rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"))
    started, losses = time.perf_counter(), []
    for step in range(steps):
        with torch.autocast(weights[0].device.type, torch.bfloat16):
            loss = loss_at(step)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        share = min(1, (step + 1) / 100) * (1 + math.cos(math.pi * step / steps)) / 2
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate * share
            optimiser.step()
            optimiser.zero_grad()
        losses.append(loss.detach())
        if (step + 1) % max(1, steps // 20) == 0:
            elapsed = time.perf_counter() - started
            print(
                f"step {step + 1}/{steps}  loss {torch.stack(losses).mean():.4f}  {elapsed:.0f} s", flush=True
            )
            losses.clear()
