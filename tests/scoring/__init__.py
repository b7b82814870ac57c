"""From logits to each token's loss."""
