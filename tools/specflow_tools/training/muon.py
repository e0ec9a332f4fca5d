"""Muon in f32. PyTorch's always multiplies in bf16, which takes most of a step on a CPU without that type."""

import math

import torch

# Scales an update to AdamW's usual root mean square, so that both take one learning rate.
ADAMW_RMS = 0.2


class Muon32(torch.optim.Muon):
    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        (group,) = self.param_groups
        for parameter in (each for each in group["params"] if each.grad is not None):
            momentum = self.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
            momentum.lerp_(parameter.grad, 1 - group["momentum"])
            update = self.orthogonalised(parameter.grad.lerp(momentum, group["momentum"]))
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.sub_(update, alpha=group["lr"] * ADAMW_RMS * math.sqrt(max(parameter.shape)))

    def orthogonalised(self, matrix: torch.Tensor) -> torch.Tensor:
        """By the Newton-Schulz iteration."""
        if len(matrix) > matrix.shape[1]:
            return self.orthogonalised(matrix.T).T
        (group,) = self.param_groups
        linear, cubic, quintic = group["ns_coefficients"]
        matrix = matrix / matrix.norm().clamp(min=group["eps"])
        for _ in range(group["ns_steps"]):
            gram = matrix @ matrix.T
            matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
        return matrix
