"""Finding a checkpoint's files, and filling sharded modules from them."""
