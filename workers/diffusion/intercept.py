"""Moved to run.py; this file goes when its last users have moved."""

from .run import intercept as intercept
