"""The checks, each a function of the Facts and the Promise. docs/checks.md explains them."""
