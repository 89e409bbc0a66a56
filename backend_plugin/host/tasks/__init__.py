"""What a model is served for. A task turns hidden states into each request's result."""
