"""Fit the weights of a few chosen tokens."""

import warnings

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import ThreadpoolController
from torch import Tensor

_THREADS = ThreadpoolController()


def fit_weights(
    x: Float[Tensor, "n d_model"],
    y: Int[Tensor, "n"],
    atoms: Float[Tensor, "k d_model"],
    penalty: float,
    curvature: float,
) -> tuple[Float[Tensor, "k classes"], Float[Tensor, "classes"]]:
    """Weights >= 0 and biases that minimise mean cross-entropy + `penalty / 2 * |directions|^2`.

    The directions are `atoms' weights`, centred over classes. Softmax ignores a number added to all of a
    token's weights, so the free optimum, shifted until each token's least weight is 0, is the non-negative
    optimum. `x` is centred, and `curvature`, a guess at the loss's, only speeds convergence.
    """
    basis, triangle = torch.linalg.qr(atoms.double().T)
    features = (x @ basis.to(x.dtype)).double().cpu()
    # In these coordinates the penalty is diagonal and the Hessian is near the identity.
    variance, rotation = torch.linalg.eigh(features.T @ features / len(x))
    scale = (curvature * variance.clamp(min=0) + penalty).rsqrt()
    constant = torch.full((len(x), 1), curvature**-0.5, dtype=torch.float64)
    design = torch.cat([features @ (rotation * scale), constant], dim=1).T.contiguous()
    ridge = torch.cat([penalty * scale.square(), scale.new_zeros(1)])
    wanted = torch.nn.functional.one_hot(y.cpu()).T.double().contiguous()

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        theta = torch.from_numpy(flat).view(len(wanted), -1)
        log_p = (theta @ design).log_softmax(dim=0)
        loss = (ridge * theta.square()).sum() / 2 - (log_p * wanted).sum() / len(x)
        return loss.item(), ((log_p.exp() - wanted) @ design.T / len(x) + ridge * theta).numpy().ravel()

    options = {"gtol": 1e-6, "ftol": 1e-12, "maxiter": 2000}
    start = np.zeros(len(wanted) * len(design))
    with _THREADS.limit(limits=1, user_api="blas"):  # SciPy's idle threads would spin on torch's cores.
        result = minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
    if np.abs(result.jac).max() > 1e-4:
        warnings.warn(
            "The token weights did not converge. Set a larger ridge=.", ConvergenceWarning, stacklevel=4
        )
    theta = torch.from_numpy(result.x).view(len(wanted), -1).T
    weights = torch.linalg.solve_triangular(triangle.cpu(), (rotation * scale) @ theta[:-1], upper=True)
    return weights - weights.amin(dim=1, keepdim=True), theta[-1] * constant[0]
