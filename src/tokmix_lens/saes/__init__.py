"""SAE-Lens in both directions. Importing this package registers our architectures with it."""

from sae_lens import registry

from tokmix_lens.saes import annealing, exporting

# Set directly, because register_sae_class refuses a second call, as after a notebook reloads this module.
registry.SAE_CLASS_REGISTRY["conca"] = exporting.ConCASAE, exporting.ConCASAEConfig
registry.SAE_TRAINING_CLASS_REGISTRY["p_anneal"] = annealing.PAnnealSAE, annealing.PAnnealSAEConfig
