"""A batch's output, as a mirrored tree or as one store, and the state of each input in it."""
