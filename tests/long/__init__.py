"""Runs that are too long for `make test`: `make soak` and `make fuzz`."""
