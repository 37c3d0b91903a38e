"""Streams that outlive their connection. A Hub stands between one Stream and any number of Readers."""
