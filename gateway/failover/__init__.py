"""Surviving an upstream: further tries before the first token, and continuation after it."""
