"""The gateway beside nginx, Caddy, LiteLLM and a plain relay. docs/performance.md gives the method."""
