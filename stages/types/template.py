"""The `template` option, which makes a prompt from named inputs."""

from string import Formatter

from ...transport.errors import ConfigError


def fields_of(template: str | None) -> frozenset[str]:
    parts = Formatter().parse(template or "{prompt}")
    return frozenset(field for _, field, _, _ in parts if field is not None)


def check_template(template: str | None) -> None:
    try:
        named = all(field.isidentifier() for field in fields_of(template))
    except ValueError:
        named = False
    if not named:
        raise ConfigError(
            "template: a field is an input's name, as in {prompt}; write {{ and }} for braces"
        )
