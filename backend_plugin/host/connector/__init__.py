"""MooncakeLayerwiseConnector: the adapter between vLLM and backend_plugin.transfer."""
