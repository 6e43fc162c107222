"""What a sweep's runs show: confidence intervals, significance tests, compute multipliers and scaling laws."""
