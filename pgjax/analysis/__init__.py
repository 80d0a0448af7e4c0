"""What users do with a model and a fit: simulate, forecast, filter, check and plot."""
