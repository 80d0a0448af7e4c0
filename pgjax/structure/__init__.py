"""What a model is like: its noiseless, finite and continuous parts."""
