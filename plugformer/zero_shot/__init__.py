"""Zero-shot and few-shot evaluation on the benchmarks of lm-evaluation-harness."""
