"""The Token-Mixture paper's fMRI experiment."""
