"""The Token-Mixture paper's recipe written out plainly, with its dense masked beta.

It is the baseline for fitting speed, and the twin that the tests hold `solver="paper"` to.
"""

import torch


def fit_dense_recipe(x, y, head, k, epochs, generator):
    """Return `(alpha, bias)`. `epochs` yields, for each epoch, its batches of row numbers."""
    n_classes = int(y.max()) + 1
    beta = (1e-3 * torch.randn(len(head), n_classes, generator=generator)).requires_grad_()
    bias = torch.zeros(n_classes, requires_grad=True)
    optimiser = torch.optim.AdamW([beta, bias], lr=1e-3, weight_decay=0.01)
    mask = torch.ones(len(head), 1)
    for epoch, batches in enumerate(epochs):
        if epoch:
            mask = torch.zeros(len(head), 1).index_fill(0, beta.relu().sum(dim=1).topk(k).indices, 1)
        for batch in batches:
            directions = ((beta.relu() * mask).T @ head).T  # Six times faster than head.T @ (...).
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(x[batch] @ directions + bias, y[batch]).backward()
            optimiser.step()
    return (beta.relu() * mask).detach(), bias.detach()


def fit_for_586_steps(x, y, head, k):
    """As long as the paper's run on IMDB, whatever the number of rows."""
    generator = torch.Generator().manual_seed(0)
    order = torch.cat([torch.randperm(len(x), generator=generator) for _ in range(128 * 586 // len(x) + 1)])
    return fit_dense_recipe(
        x, y, head, k, order[: 128 * 586].view(586, 128).split((196, 195, 195)), generator
    )
