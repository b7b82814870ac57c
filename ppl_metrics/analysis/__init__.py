"""Host-side analysis that turns a traced step into a `TokenBatch`."""
