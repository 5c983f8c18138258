"""The one splitter, intervals, correlation and the two logistic solvers."""
