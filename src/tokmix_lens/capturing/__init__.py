"""From texts to rows of activations: in memory, on disk or live."""
