"""Device checks, the rate check, benchmarks, frame capture and the engine report."""
