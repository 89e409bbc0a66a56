"""Request state, batch building and sampling, for tensors on any device."""
