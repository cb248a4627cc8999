"""What runs one compile: this machine, a manylinux container, or Windows with its own toolkit."""
