"""ConCA as a SAE-Lens architecture."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from sae_lens import SAE, SAEConfig
from torch import Tensor, nn

from tokmix_lens.conca.conca_dictionary import ConCA, normalise_groups
from tokmix_lens.conca.config import ConCAConfig
from tokmix_lens.dictionaries.dense_dictionary import QUANTILES
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.hosts.transformer_bridge import BridgeHost
from tokmix_lens.models.measure_origin import site_origins
from tokmix_lens.saes.metadata import Expectations, metadata_of, without_local_paths
from tokmix_lens.saes.sae_dictionary import SAEDictionary, assembled

_NAMES = {"bias": "b_enc", "decoder": "W_dec", "offset": "b_dec", "encoder": "W_enc"}


@dataclass
class ConCASAEConfig(SAEConfig):
    """`settings` holds the fields of a `ConCAConfig`."""

    apply_b_dec_to_input: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    has_code_vectors: bool = False

    @classmethod
    def architecture(cls) -> str:
        return "conca"


class ConCASAE(SAE[ConCASAEConfig]):
    """A trained ConCA. It acts the same in training mode, in which SAE-Lens loads it."""

    b_enc: nn.Parameter
    gain: nn.Parameter
    shift: nn.Parameter
    centre: nn.Parameter
    code_quantiles: Float[Tensor, "n_codes levels"]
    code_vectors: Float[Tensor, "n_codes d_model"] | None

    def initialize_weights(self) -> None:
        super().initialize_weights()
        self.n_groups = ConCAConfig.from_json(self.cfg.settings | {"width": self.cfg.d_sae}).n_groups
        self.b_enc, self.shift = (nn.Parameter(self.b_dec.new_zeros(self.cfg.d_sae)) for _ in range(2))
        self.gain = nn.Parameter(torch.ones_like(self.shift))
        self.centre = nn.Parameter(torch.zeros_like(self.b_dec))
        self.register_buffer("code_quantiles", self.b_dec.new_zeros(self.cfg.d_sae, len(QUANTILES)))
        vectors = torch.zeros_like(self.W_dec) if self.cfg.has_code_vectors else None
        self.register_buffer("code_vectors", vectors)

    def encode(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch n_codes"]:
        z = self.hook_sae_acts_pre((self.process_sae_in(x) - self.centre) @ self.W_enc + self.b_enc)
        return self.hook_sae_acts_post(normalise_groups(z, self.n_groups) * self.gain + self.shift)

    def decode(self, feature_acts: Float[Tensor, "*batch n_codes"]) -> Float[Tensor, "*batch d_model"]:
        rows = self.hook_sae_recons(feature_acts @ self.W_dec + self.b_dec)
        return self.run_time_activation_norm_fn_out(rows)

    @torch.no_grad()
    def fold_and_get_W_dec_norm(self) -> Float[Tensor, "n_codes"]:
        """The lengths go into the gain and shift. In the encoder, the norm would mix them up."""
        lengths = self.get_W_dec_norm()
        self.W_dec.data = self.W_dec / lengths[:, None]
        self.gain.data, self.shift.data = self.gain * lengths, self.shift * lengths
        self.code_quantiles = self.code_quantiles * lengths[:, None]
        self._convert_vectors(lambda vectors: vectors / lengths[:, None])
        return lengths

    def fold_activation_norm_scaling_factor(self, scaling_factor: float) -> None:
        super().fold_activation_norm_scaling_factor(scaling_factor)
        self.centre.data /= scaling_factor
        self._convert_vectors(lambda vectors: vectors / scaling_factor)

    def fold_activation_whitening(
        self, mean: Tensor, whitening_matrix: Tensor, unwhitening_matrix: Tensor
    ) -> None:
        super().fold_activation_whitening(mean, whitening_matrix, unwhitening_matrix)
        self.centre.data = self.centre.data @ unwhitening_matrix.to(self.centre)
        self._convert_vectors(lambda vectors: vectors @ unwhitening_matrix.to(vectors))

    def _convert_vectors(self, as_the_decoder: Callable[[Tensor], Tensor]) -> None:
        if self.code_vectors is not None:
            self.code_vectors = as_the_decoder(self.code_vectors)

    def to_conca(self) -> ConCA:
        """The dictionary that this was exported from."""
        ours = {theirs: name for name, theirs in _NAMES.items()}
        tensors = {ours.get(n, n): t.T if n == "W_enc" else t for n, t in self.state_dict().items()}
        config, expects = ConCAConfig.from_json(self.cfg.settings), Expectations.of(self.cfg.metadata)
        return ConCA(config, tensors, expects.origin, expects.site, self.cfg.step)


def to_sae_lens(dictionary: ConCA | SAEDictionary, *, model: Any = None) -> SAE[Any]:
    """A copy of a dictionary as a `sae_lens.SAE`, to save, splice or evaluate there.

    `model` is checked, and the hook gets the name that this host always honours: TransformerLens 3's bridge
    ignores `hook_resid_post` in `run_evals`.
    """
    if isinstance(dictionary, SAEDictionary):
        sae = assembled(without_local_paths(dictionary.sae.cfg.to_dict()), dictionary.sae.state_dict())
    elif isinstance(dictionary, ConCA):
        config = ConCASAEConfig(
            d_in=dictionary.d_model,
            d_sae=dictionary.n_codes,
            settings=asdict(dictionary.config),
            step=dictionary.step,
            has_code_vectors=dictionary.code_vectors is not None,
            metadata=metadata_of(dictionary.origin, dictionary.site, centred=False),
        )
        weights = {_NAMES.get(n, n): t.T if n == "encoder" else t for n, t in dictionary.state_dict().items()}
        sae = assembled(config.to_dict(), weights)
    else:
        raise TypeError(f"Wanted a ConCA or an SAE dictionary, but got a {type(dictionary).__name__}.")
    if model is not None:
        _fit_to(sae, dictionary, model)
    return sae.eval()


def _fit_to(sae: SAE[Any], dictionary: ConCA | SAEDictionary, model: Any) -> None:
    host = host_of(model)
    bound = dictionary.check(model)
    found = site_origins(host, [bound.hook.site])[bound.hook.site]
    wants_centred = isinstance(dictionary, SAEDictionary) and dictionary.expects.centred
    if bound.conversion or (wants_centred and found.ignores_mean and not found.centred):
        raise ValueError(
            "SAE-Lens does not convert between raw and processed weights, and this model is not processed as "
            "the dictionary expects. Load it with "
            f"{sae.cfg.metadata.model_from_pretrained_kwargs or 'raw weights'}."
        )
    if isinstance(host, BridgeHost) and found.site != "final":
        hook_name = "blocks.0.hook_in" if found.site == "embed" else f"blocks.{found.site}.hook_out"
        sae.cfg.metadata.hook_name = hook_name
