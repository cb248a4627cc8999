"""The checks. Each is a function from Facts and Terms to findings; docs/checks.md explains them."""
