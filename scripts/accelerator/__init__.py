"""The parts of accelerator_benchmark.py."""
