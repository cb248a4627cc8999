"""Judging: pure functions from the Facts of a wheel, and a Promise, to findings."""
