"""Profiles and latency-aware selection for apps that stay on `flwr run`."""

from umbel.stock.mod import PROFILE_KEY, profile_mod
from umbel.stock.strategy import SelectByResponseTime

__all__ = ["PROFILE_KEY", "SelectByResponseTime", "profile_mod"]
