"""The endpoint picker: the gateway behind Envoy's ext_proc, where Envoy calls the workers."""
