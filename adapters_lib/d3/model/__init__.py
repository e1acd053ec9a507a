"""The networks: the shared backbone, the adapters, their losses and the routed system."""
