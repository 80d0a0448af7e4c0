"""Array building blocks that know nothing of models: noise, weights, small matrices."""
