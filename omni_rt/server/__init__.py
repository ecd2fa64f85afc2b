"""An engine behind HTTP. It imports nothing, since the command line reads its flags without the extras."""
