"""The GPU path. Triton's interpreter can run all of it on a CPU but the capture of graphs."""
