"""Reading of the TOML config file, which can hold the sources and every setting of `tasktap run`."""

import os
import tomllib
from pathlib import Path
from typing import Any

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.limits import MIB
from tasktap.schemas.nats import LOGIN_FILE_FIELDS
from tasktap.schemas.settings import PATH_SETTINGS, KernelPatterns, Settings, make_settings
lazy from tasktap.sources.planner import is_path_source
lazy from tasktap.vendors.registry import check_endpoints

MAX_CONFIG_BYTES = MIB


def read_config(path: Path) -> tuple[list[str], dict[str, Any]]:
    """Return the sources and the setting values. Relative paths are resolved against the file's directory."""
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    try:
        sources, values = _parse_config(content)
    except (TasktapError, ValueError, RecursionError) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        raise TasktapError(f"{path}: {cause}") from None

    def resolve_path(configured_path: str) -> str:
        # Path.expanduser raises RuntimeError for an unknown user.
        return str(path.absolute().parent / os.path.expanduser(configured_path))  # noqa: PTH111

    values |= {key: resolve_path(values[key]) for key in PATH_SETTINGS if key in values}
    if login := values.get("nats_login"):
        login |= {key: resolve_path(login[key]) for key in LOGIN_FILE_FIELDS if login.get(key)}
    return [resolve_path(source) if is_path_source(source) else source for source in sources], values


def read_settings(path: Path | None) -> Settings:
    """Return the settings in the config file at `path`, or the defaults if `path` is None."""
    if path is None:
        return make_settings({})
    _, values = read_config(path)
    return make_settings(values)


def read_kernel_patterns(path: Path | None) -> KernelPatterns:
    """Return the `kernel_kinds` table of the config file at `path`, or no patterns if `path` is None."""
    return read_settings(path).kernel_kinds


def read_team_and_kind_settings(path: Path | None) -> dict[str, Any]:
    """Return the settings that the temporary runs of `top` and `report` take from a config file."""
    settings = read_settings(path)
    return {"teams": settings.teams, "max_teams": settings.max_teams, "kernel_kinds": settings.kernel_kinds}


def _parse_config(content: bytes) -> tuple[list[str], dict[str, Any]]:
    if len(content) > MAX_CONFIG_BYTES:
        raise TasktapError(f"a config file may be at most {MAX_CONFIG_BYTES // MIB} MiB")
    document = tomllib.loads(content.decode("utf-8-sig"))
    values = {key.replace("-", "_"): value for key, value in document.items()}
    if len(values) < len(document):
        raise TasktapError("a key is given twice, once with - and once with _")
    sources = values.pop("sources", [])
    if not (isinstance(sources, list) and all(isinstance(source, str) for source in sources)):
        raise TasktapError("sources must be a list of strings")
    # Validate here, so that the error names the file.
    check_endpoints(make_settings(values).endpoints)
    return sources, values
