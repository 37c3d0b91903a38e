"""The gateway beside nginx and a plain relay. docs/performance.md gives the method."""
