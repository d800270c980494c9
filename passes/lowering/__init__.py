"""Rewrites of ops into plainer ones, for a back end that lacks them or runs those faster."""
