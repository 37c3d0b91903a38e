"""The one settings model behind flags, variables and the file."""

from gateway.settings.loading import BadSettings, load_settings
from gateway.settings.model import RouteSettings, Settings, StreamSettings, UpstreamSettings

__all__ = ["BadSettings", "RouteSettings", "Settings", "StreamSettings", "UpstreamSettings", "load_settings"]
