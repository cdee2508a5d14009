"""Names for the CUDA driver's tensor map enums, indexed by enum value."""

TENSOR_MAP_DTYPES = "u8 u16 u32 i32 u64 i64 f16 f32 f64 bf16 f32 tf32 tf32 u4 u4 u6".split()  # noqa: SIM905
TENSOR_MAP_SWIZZLES = ("none", "32B", "64B", "128B", "128B_ATOM_32B")
PADDED_DTYPE_CODES = (14, 15)  # 16U4_ALIGN16B and 16U6_ALIGN16B
