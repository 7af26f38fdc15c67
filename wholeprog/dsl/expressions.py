"""Moved to `wholeprog.plan.expressions`."""

from wholeprog.plan.expressions import *  # noqa: F403
