"""The base class of all user settings."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """An immutable settings table that rejects unknown keys, infinities and NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
