"""The one splitter, intervals and the two logistic solvers."""
