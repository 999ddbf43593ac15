"""Makes the tree exact for engines that publish their cache events, as vLLM and SGLang do."""
