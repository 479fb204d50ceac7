"""Explain a failure: who broke it, where and why, with a repro."""
