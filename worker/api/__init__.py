"""The worker's HTTP side: routes, parameters, answers and tool calls."""
