"""The benchmark behind scripts/benchmark.sh. docs/performance.md describes the method."""
