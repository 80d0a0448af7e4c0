"""Array building blocks that know nothing of models: loops, noise, small matrices."""
