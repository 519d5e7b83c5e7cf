"""Reads a user's JSON file into a record, or says what is wrong with it."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from .errors import BadInput

MAX_FILE_BYTES = 16 << 20
Record = TypeVar("Record", bound=BaseModel)


def read_record(path: Path, record_type: type[Record], description: str) -> Record:
    """Parse a JSON file, or raise `BadInput` saying that it is not `description`, and why."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadInput(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    try:
        return record_type.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise BadInput(f"{path} is not {description}: {where}: {first['msg']}") from None
