"""`--config`: a TOML file of settings, which flags and environment variables override."""

from pathlib import Path

import click

from tsdehaze.core.errors import OptionError


def _load_config(ctx: click.Context, parameter: click.Parameter, path: Path | None) -> None:
    if path is None or ctx.resilient_parsing:
        return
    import json
    import tomllib

    try:
        content = path.read_bytes()
        table = tomllib.loads(content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise OptionError(f"{path} cannot be read ({error.strerror}); check its name.") from error
    except ValueError as error:
        raise OptionError(
            f"{path} is not valid TOML ({error}); save it as UTF-8, with Windows paths in 'single quotes'."
        ) from error
    options = {option.name: option for option in ctx.command.params if isinstance(option, click.Option)}
    ctx.default_map = {}
    for key, value in table.items():
        option = options.get(key.replace("-", "_"))
        if option is None or option is parameter:
            raise OptionError(
                f"{path} has the unknown key {key!r}; keys are the flags of {ctx.command_path} --help."
            )
        if any(character < " " for character in str(value if isinstance(value, str) else "")):
            raise OptionError(
                f"{path} has a backslash escape in {key!r}; put Windows paths in 'single quotes'."
            )
        ctx.default_map[str(option.name)] = _format_as_argument(value, option)


def _format_as_argument(value: object, option: click.Option) -> object:
    """Convert a TOML `value` to command-line text, so that it is validated like its flag."""
    if option.multiple:
        if isinstance(value, dict):
            return [f"{key}={item}" for key, item in value.items()]
        return list(map(str, value if isinstance(value, list) else [value]))
    return (
        ("-" if option.name == "zoom" else ",").join(map(str, value))
        if isinstance(value, list)
        else str(value)
    )


config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=_load_config,
    help="TOML file of option values; flags override it.",
)
