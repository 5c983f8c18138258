"""The ConCA paper's synthetic experiment (appendix M), in which the true concepts are known."""

from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from tokmix_lens import evals
from tokmix_lens.conca.config import ConCAConfig
from tokmix_lens.conca.controls import controls
from tokmix_lens.conca.trainer import train_conca
from tokmix_lens.core.checks import check_count
from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.dictionaries.dictionary import Dictionary
from tokmix_lens.evals.item_scores import scores, summarised
from tokmix_lens.saes.train_sae import train_sae
from tokmix_lens.stats import wide_logistic
from tokmix_lens.stats.same_text import numbered
from tokmix_lens.stats.splits import linked_pairs
from tokmix_lens.studies.verdicts import judged

_LATENTS, _WIDTH = 5, 10
_BITS = torch.arange(2**_LATENTS)[:, None] >> torch.arange(_LATENTS) & 1
Trained = TypeVar("Trained", bound=Dictionary)


def synthetic_graph(
    *,
    graphs: int = 10,
    width: int = 64,
    steps: int = 1000,
    seed: int = 0,
    progress: bool = True,
    **settings: Any,
) -> pd.DataFrame:
    """Recover five binary concepts from a small network that was trained to fill in a hidden bit.

    Args:
        graphs: Random worlds, which the intervals are over.
        width: Codes in each dictionary.
        steps: Training steps for each.
        seed: Fixes the worlds.
        progress: Show a bar when the job takes more than a second.
        **settings: Further fields of `ConCAConfig`.

    Returns:
        A table like `compare`'s, of `pair_auc` and MPC for ConCA, p-annealing and the controls; and the
        `probe_accuracy` of a linear probe for the concepts on the `"representation"` itself.
    """
    tables, accuracies = [], []
    shared: dict[str, Any] = {"width": width, "steps": steps, "batch_size": 256}
    for graph in progress_bar(range(check_count("graphs", graphs)), "graphs", progress):
        world = World(np.random.default_rng([seed, graph]))
        rows = world.rows(world.draw(8192))
        concepts = [world.pairs(latent, 200) for latent in range(_LATENTS)]
        quiet: dict[str, Any] = {"device": "cpu", "progress": False, "eval_every": steps}
        conca = finished(train_conca(rows, ConCAConfig(**shared | settings, seed=seed + graph), **quiet))
        sae = train_sae(rows, "p_anneal", site=0, seed=seed + graph, l1_coefficient=0.3, **shared, **quiet)
        trained = {"conca": conca, "p_anneal": finished(sae)}
        added = controls(rows, width, seed=seed + graph)
        for name, dictionary in {**trained, **added}.items():
            found = [score(dictionary, concepts, seed=seed) for score in (evals.pair_auc, evals.mpc)]
            means = pd.concat(found, ignore_index=True)
            tables.append(scores(means["metric"], graph, means["value"]).assign(dictionary=name))
        accuracies.append(world.probe_accuracy())
    probe = summarised(scores("probe_accuracy", range(graphs), accuracies))
    probe = probe.assign(dictionary="representation", unit="share of rows")
    comparison = judged(pd.concat(tables), dict.fromkeys(trained, tuple(added)))
    return of_kind("comparison", pd.concat([comparison, probe], ignore_index=True))


def finished(dictionary: Trained) -> Trained:
    """A trainer that is interrupted returns what it has, which must not be scored as if finished."""
    if not dictionary.finished:
        raise KeyboardInterrupt
    return dictionary


class World:
    """Five binary latents on a random graph, shown as five scrambled bits of which one is hidden.

    Ten expected edges among five nodes make the graph complete, so each latent depends on all before it.
    """

    def __init__(self, random: np.random.Generator) -> None:
        self._random, self.chances = random, np.ones(len(_BITS))
        for latent in range(_LATENTS):
            on = random.uniform(0.2, 0.8, 2**latent)[np.arange(len(_BITS)) % 2**latent]
            self.chances *= np.where(_BITS[:, latent], on, 1 - on)
        self._table = self._learn(_BITS[random.permutation(len(_BITS))], int(random.integers(2**31)))

    def draw(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Joint states of the latents, and which bit is hidden in each."""
        return self._random.choice(len(_BITS), n, p=self.chances), self._random.integers(_LATENTS, size=n)

    def rows(self, drawn: tuple[np.ndarray, np.ndarray]) -> Float[Tensor, "n d_model"]:
        """The network's representation of each."""
        return self._table[drawn]

    def pairs(self, latent: int, n: int) -> evals.ConceptRows:
        """Draws with one latent off and on, and all else the same."""
        states, hidden = self.draw(n)
        off = states & ~(1 << latent)
        repeated = pd.Series(off * _LATENTS + hidden).duplicated().to_numpy()
        sides = self.rows((off, hidden)), self.rows((off | 1 << latent, hidden))
        # With a bit hidden, two states can be one input, which is to these pairs what a word is to others.
        inputs = numbered(row.tobytes() for row in torch.cat(sides).numpy())
        return evals.ConceptRows(f"latent {latent}", *sides, repeated, linked_pairs(*inputs.reshape(2, -1)))

    def probe_accuracy(self) -> float:
        """Of linear probes for the latents, on fresh draws."""
        train, test = self.draw(512), self.draw(2048)
        own, other = wide_logistic.kernels(self.rows(train).double(), self.rows(test).double())
        logits = wide_logistic.fit(own, _BITS[train[0]].T.bool(), 1.0).logits(other)
        return float(((logits > 0) == _BITS[test[0]].T).double().mean())

    def _learn(self, shown: Tensor, seed: int) -> Float[Tensor, "states hidden d_model"]:
        """Train on the exact distribution, and return the representation of every possible input."""
        symbols = torch.where(torch.eye(_LATENTS).bool(), 2, shown[:, None])  # 2 stands for the hidden bit.
        inputs = rearrange(
            one_hot(symbols, 3).float(), "state hidden bit symbol -> state hidden (bit symbol)"
        )
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            encoder = nn.Sequential(nn.Linear(3 * _LATENTS, 64), nn.GELU(), nn.Linear(64, _WIDTH))
            head = nn.Linear(_WIDTH, _LATENTS)
            optimiser = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 1e-2)
            for _ in range(500):
                logits = head(encoder(inputs)).diagonal(dim1=1, dim2=2)
                losses = binary_cross_entropy_with_logits(logits, shown.float(), reduction="none")
                optimiser.zero_grad()
                (losses.mean(dim=1) @ torch.tensor(self.chances).float()).backward()
                optimiser.step()
        return encoder(inputs).detach()
