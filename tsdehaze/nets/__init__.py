"""Network architectures, checkpoints and inference runtimes."""
