"""The API's enum values, which PyArmNN offers as integers named `<Enum>_<Member>`."""

from strop.formats.armnn import schema
from strop.pyarmnn.errors import ArmNNError

# These four are numbered differently in files. Where releases disagree, the numbers are those of 20.08.
_RENUMBERED = {
    "DataLayout": "- NCHW NHWC NDHWC NCDHW",
    "DataType": "Float16 Float32 QAsymmU8 Signed32 Boolean QSymmS16 - QSymmS8 QAsymmS8 BFloat16 Signed64",
    "ResizeMethod": "Bilinear NearestNeighbor",
    "UnaryOperation": "Abs Exp Sqrt Rsqrt Neg LogicalNot Log Sin Ceil",
    "ShapeInferenceMethod": "ValidateOnly InferAndValidate",
}
ENUMS = {
    enum: {member: number for number, member in enumerate(members) if member != "-"}
    for enum, members in (schema.ENUMS | {enum: tuple(text.split()) for enum, text in _RENUMBERED.items()}).items()
}
CONSTANTS = {f"{enum}_{member}": number for enum, members in ENUMS.items() for member, number in members.items()}


def member_name(enum: str, number: int) -> str:
    for member, value in ENUMS[enum].items():
        if value == number:
            return member
    raise ArmNNError(f"{number!r} is not a {enum}; the values are {ENUMS[enum]}")
