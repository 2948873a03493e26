"""A node's compose file: writing one, and deciding whether one may be released."""

from underseal_publisher.compose.backend import check_backend
from underseal_publisher.compose.check import plan_of
from underseal_publisher.compose.release import recompute, release_of
from underseal_publisher.compose.select_images import read_registries
from underseal_publisher.compose.settings import loopback_warnings, require_policy

__all__ = [
    "check_backend",
    "loopback_warnings",
    "plan_of",
    "read_registries",
    "recompute",
    "release_of",
    "require_policy",
]
