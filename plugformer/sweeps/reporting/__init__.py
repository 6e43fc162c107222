"""From a sweep's folder to its findings, in every format."""
