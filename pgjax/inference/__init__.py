"""What users call to fit a model, and what they get back."""
