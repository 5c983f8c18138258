"""The p-annealing SAE of Karvonen et al. (2024), as a SAE-Lens training architecture."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from sae_lens import SAEConfig, StandardSAEConfig, StandardTrainingSAE, StandardTrainingSAEConfig
from sae_lens.saes.sae import TrainStepInput
from torch import Tensor


@dataclass
class PAnnealSAEConfig(StandardTrainingSAEConfig):
    """The penalty is the sum of `f ** p`. From `anneal_start` to `anneal_end`, `p` falls in stages from 1."""

    p_end: float = 0.2
    anneal_start: int = 500
    anneal_end: int = 2000
    n_stages: int = 10

    @classmethod
    def architecture(cls) -> str:
        return "p_anneal"

    def get_inference_config_class(self) -> type[SAEConfig]:
        return StandardSAEConfig

    def p_at(self, step: int) -> float:
        """The exponent after this many steps."""
        progress = (step - self.anneal_start) / max(1, self.anneal_end - self.anneal_start)
        stage = 0 if progress < 0 else min(self.n_stages, 1 + int(progress * self.n_stages))
        return 1 - (1 - self.p_end) * stage / self.n_stages


class PAnnealSAE(StandardTrainingSAE):
    """Whenever `p` falls, the coefficient is rescaled so that the penalty keeps its size."""

    cfg: PAnnealSAEConfig
    p = 1.0
    factor = 1.0

    def calculate_aux_loss(
        self, step_input: TrainStepInput, feature_acts: Tensor, hidden_pre: Tensor, sae_out: Tensor
    ) -> dict[str, Tensor]:
        weighted = feature_acts * self.W_dec.norm(dim=1)
        if (p := self.cfg.p_at(step_input.n_training_steps)) != self.p:
            if weighted.any():
                self.factor *= (_penalty(weighted, self.p) / _penalty(weighted, p)).item()
            self.p = p
        return {"lp_loss": step_input.coefficients["l1"] * self.factor * _penalty(weighted, p)}


def _penalty(features: Float[Tensor, "n n_codes"], p: float) -> Float[Tensor, ""]:
    # The slope of f ** p has no bound at zero.
    powered = features if p == 1 else torch.where(features > 0, features.clamp(min=1e-6) ** p, 0)
    return powered.sum(dim=-1).mean()
