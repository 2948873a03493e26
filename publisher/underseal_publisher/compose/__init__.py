"""A node's compose file: writing one, and deciding whether one may be released."""

from underseal_publisher.compose.backend import check_backend
from underseal_publisher.compose.check import plan_of
from underseal_publisher.compose.release import recompute, release_of
from underseal_publisher.compose.settings import require_policy

__all__ = ["check_backend", "plan_of", "recompute", "release_of", "require_policy"]
