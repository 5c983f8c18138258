"""The Token-Mixture paper's recipe (its section 3.2 and appendix C.3)."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tokmix_lens.mixture.solver import Mixture

_BATCH = 128


def solve_paper(
    x: Float[Tensor, "n d_model"],
    y: Int[Tensor, "n"],
    atoms: Float[Tensor, "vocab d_model"],
    k: int,
    epochs: int,
    seed: int,
) -> Mixture:
    """AdamW on `weights = relu(beta)`: every token in the first epoch, then the `k` heaviest in each.

    The paper gives no initial `beta`, and zero would get no gradient, so it is drawn from N(0, 1e-3^2).
    Masked tokens are left out of the product, which changes no number.
    """
    generator = torch.Generator().manual_seed(seed)
    n_classes = int(y.max()) + 1
    with torch.inference_mode(False), torch.enable_grad():
        x, y, atoms = (t.clone() if t.is_inference() else t for t in (x, y, atoms))
        beta = (1e-3 * torch.randn(len(atoms), n_classes, generator=generator)).to(atoms).requires_grad_()
        bias = atoms.new_zeros(n_classes, requires_grad=True)
        optimiser = torch.optim.AdamW([beta, bias], lr=1e-3, weight_decay=0.01)
        rows, active = torch.arange(len(atoms), device=atoms.device), atoms
        for epoch in range(epochs):
            if epoch and k < len(atoms):
                rows = beta.relu().sum(dim=1).topk(k).indices
                active = atoms[rows]
            for batch in torch.randperm(len(x), generator=generator).split(_BATCH):
                directions = beta[rows].relu().T @ active
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(x[batch] @ directions.T + bias, y[batch]).backward()
                optimiser.step()
    weights = beta.detach()[rows].relu().double()
    at_mean = bias.detach() + (x.mean(dim=0) @ active.T).double() @ weights
    used = weights.sum(dim=1) > 0
    return Mixture(rows[used].cpu(), weights[used].cpu(), at_mean.cpu())
