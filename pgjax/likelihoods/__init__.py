"""Ways to integrate the path out, which the search and the samplers share."""
