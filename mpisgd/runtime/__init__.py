"""Infrastructure: the communicator, reproducible sums, SIMD, compilation, files, threads and signals."""
