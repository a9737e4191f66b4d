"""Measures what lossy verifiers gain and cost, and how temperature changes acceptance."""
