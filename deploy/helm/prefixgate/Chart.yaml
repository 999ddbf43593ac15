apiVersion: v2
name: prefixgate
description: An OpenAI-compatible gateway that routes each request to the worker holding its prefix
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"  # For the sleep action in preStop.
