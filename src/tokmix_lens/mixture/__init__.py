"""The Token-Mixture probe, its solvers and its baselines."""
