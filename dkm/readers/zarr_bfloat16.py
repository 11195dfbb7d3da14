"""Zarr's data type "bfloat16", which TensorStore and zarrs write and zarr-python lacks."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from zarr.dtype import DataTypeValidationError, RawBytes, data_type_registry

from dkm.readers.arrays import BFLOAT16

_NAME = "bfloat16"


@dataclass(frozen=True, kw_only=True)
class BFloat16(RawBytes):
    length: int = 2

    @classmethod
    def from_native_dtype(cls, dtype: Any) -> Self:
        raise DataTypeValidationError("dkm only reads bfloat16.")

    def to_native_dtype(self) -> Any:
        return BFLOAT16

    @classmethod
    def _from_json_v2(cls, data: Any) -> Self:
        return cls._from_json_v3(data["name"] if isinstance(data, dict) else None)

    @classmethod
    def _from_json_v3(cls, data: Any) -> Self:
        if data != _NAME:
            raise DataTypeValidationError(f"{data!r} is not {_NAME}.")
        return cls()

    def to_json(self, zarr_format: Any) -> Any:
        return _NAME if zarr_format == 3 else {"name": _NAME, "object_codec_id": None}

    def from_json_scalar(self, data: Any, *, zarr_format: Any) -> Any:
        is_bits = str(data).startswith("0x")
        bits = int(data, 16) if is_bits else int(np.float32(data).view(np.uint32)) >> 16
        return np.array(bits, np.uint16).view(BFLOAT16)[()]

    def to_json_scalar(self, data: Any, *, zarr_format: Any) -> str:
        return f"0x{int.from_bytes(bytes(data), 'little'):04x}"


def register_bfloat16() -> None:
    """Unless the caller has registered a type of that name."""
    if _NAME not in data_type_registry.contents:
        data_type_registry.register(_NAME, BFloat16)
