"""What lossy verifiers gain and cost, and what temperature does to acceptance."""
