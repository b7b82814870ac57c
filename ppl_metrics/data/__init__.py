"""Host-side representation of a batch: its tokens, sequences and sampler information. See token_batch.py first."""
