"""Semantics of the asynchronous instructions: cp.async, TMA, wgmma and tcgen05."""
