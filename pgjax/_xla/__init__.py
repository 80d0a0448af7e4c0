"""All that knows the compiler, or a name that JAX may change. It alters only the speed."""
