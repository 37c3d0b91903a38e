"""Talking to the caller. The only package that touches uvicorn's insides."""
