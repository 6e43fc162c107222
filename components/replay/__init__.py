"""Recording a step once and replaying it: on a tape for a CPU, and as a CUDA graph."""
