"""The load client: sends a workload to an OpenAI-compatible server, and times the answers."""
