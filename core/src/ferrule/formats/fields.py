"""The numbers that onnx.proto gives to the fields that Ferrule reads. There is a class for each message."""


class ModelField:
    IR_VERSION = 1
    PRODUCER_NAME = 2
    PRODUCER_VERSION = 3
    DOMAIN = 4
    MODEL_VERSION = 5
    DOC_STRING = 6
    GRAPH = 7
    OPSET_IMPORT = 8
    METADATA_PROPS = 14
    FUNCTIONS = 25


class OperatorSetIdField:
    DOMAIN = 1
    VERSION = 2


class StringStringEntryField:
    KEY = 1
    VALUE = 2


class GraphField:
    NODE = 1
    NAME = 2
    INITIALIZER = 5
    DOC_STRING = 10
    INPUT = 11
    OUTPUT = 12
    SPARSE_INITIALIZER = 15


class FunctionField:
    NAME = 1
    INPUT = 4
    OUTPUT = 5
    NODE = 7
    OPSET_IMPORT = 9
    DOMAIN = 10
    ATTRIBUTE_PROTO = 11
    OVERLOAD = 13


class NodeField:
    INPUT = 1
    OUTPUT = 2
    NAME = 3
    OP_TYPE = 4
    ATTRIBUTE = 5
    DOC_STRING = 6
    DOMAIN = 7
    OVERLOAD = 8
    METADATA_PROPS = 9


class AttributeField:
    NAME = 1
    F = 2
    I = 3  # noqa: E741
    S = 4
    T = 5
    G = 6
    FLOATS = 7
    INTS = 8
    STRINGS = 9
    TENSORS = 10
    TP = 14
    TYPE = 20
    REF_ATTR_NAME = 21
    SPARSE_TENSOR = 22


class TensorField:
    DIMS = 1
    DATA_TYPE = 2
    FLOAT_DATA = 4
    INT32_DATA = 5
    STRING_DATA = 6
    INT64_DATA = 7
    NAME = 8
    RAW_DATA = 9
    DOUBLE_DATA = 10
    UINT64_DATA = 11
    EXTERNAL_DATA = 13
    DATA_LOCATION = 14


class SparseTensorField:
    VALUES = 1
    INDICES = 2
    DIMS = 3


class ValueInfoField:
    NAME = 1
    TYPE = 2


class TypeField:
    TENSOR_TYPE = 1
    SEQUENCE_TYPE = 4
    MAP_TYPE = 5
    OPAQUE_TYPE = 7
    SPARSE_TENSOR_TYPE = 8
    OPTIONAL_TYPE = 9


class TypeTensorField:
    ELEM_TYPE = 1
    SHAPE = 2


class TypeSequenceField:
    ELEM_TYPE = 1


class TypeOptionalField:
    ELEM_TYPE = 1


class TypeMapField:
    KEY_TYPE = 1
    VALUE_TYPE = 2


class TensorShapeField:
    DIM = 1


class DimensionField:
    DIM_VALUE = 1
    DIM_PARAM = 2
    DENOTATION = 3
