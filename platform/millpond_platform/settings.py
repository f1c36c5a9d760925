"""What the operator sets through `MILLPOND_*` environment variables."""

from pathlib import Path

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from millpond_platform.errors import InputError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MILLPOND_", env_ignore_empty=True)

    home: Path = Field(default_factory=lambda: Path.home() / ".millpond")
    worker_wait_seconds: PositiveFloat = 900
    max_data_bytes: PositiveInt = 4 << 30

    def cache(self, kind: str) -> Path:
        return self.home.expanduser() / "cache" / kind


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"MILLPOND_{str(fault['loc'][0]).upper()}: {fault['msg']}.") from None
