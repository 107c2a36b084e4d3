"""The parts of test_sweep.py."""
