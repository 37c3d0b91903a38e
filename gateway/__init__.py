"""A reverse proxy that keeps LLM streams whole."""
