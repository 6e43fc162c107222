"""What a sweep's runs show: intervals, verdicts and compute multipliers."""
