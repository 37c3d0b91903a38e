"""Talking to the model API."""
