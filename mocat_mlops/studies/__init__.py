"""The papers' experiments: benchmarks, ablations and biomarker ranking. None uses the store."""
