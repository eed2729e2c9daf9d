"""Rewrites that know no target."""

from strop.passes.pipeline import optimize

__all__ = ["optimize"]
