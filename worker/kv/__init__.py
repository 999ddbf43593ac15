"""The KV cache's bookkeeping: which page holds which prefix. Runners hold the tensors."""
