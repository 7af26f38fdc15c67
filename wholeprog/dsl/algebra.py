"""Moved to `wholeprog.plan.algebra`."""

from wholeprog.plan.algebra import *  # noqa: F403
