"""`plugformer check device=cuda`: the bundled kernels, laws and generation on this machine, and a report for a bug."""
