"""Benchmarks of pgjax beside its peers. docs/benchmarks.md gives the method and the figures."""
