"""Simulated devices, on which either engine runs."""
