"""Messages for the optional dependencies."""


def describe_install(extra: str) -> str:
    return f'add it with pip install ".[{extra}]" in the tsdehaze source directory'
