"""What runs in a worker. It travels with the calls, so it uses only the standard library and cloudpickle."""
