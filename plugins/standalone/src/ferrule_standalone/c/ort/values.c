/* onnxruntime's tensors, and their types. */

typedef struct {
    FerruleTensor tensor;
    OrtAllocator *owner; /* NULL if the memory is the caller's. */
    int64_t sharers;     /* Those who will release it, besides the first. */
} OrtValue;

/* Serves as OrtTypeInfo and as OrtTensorTypeAndShapeInfo, since every value is a tensor. */
typedef struct {
    int32_t type;
    int32_t rank; /* -1 if it is not declared. */
    int64_t shape[FERRULE_MAX_RANK];
    const char *const *axes;
} OrtTypeInfo;

/* `bytes` becomes what the shape takes. */
static OrtStatus *shaped_tensor(const int64_t *shape, size_t rank, int type, FerruleTensor *tensor) {
    if (!element_type(type)) {
        return refusal(ORT_NOT_IMPLEMENTED, "this library has only tensors of numbers, and none of the type %d",
                       (int64_t)type);
    }
    if (rank > FERRULE_MAX_RANK) {
        return refusal(ORT_INVALID_ARGUMENT, "a tensor has rank %d; the limit is %d", (int64_t)rank,
                       (int64_t)FERRULE_MAX_RANK);
    }
    *tensor = (FerruleTensor){.type = type, .rank = (int32_t)rank};
    for (size_t axis = 0; axis < rank; axis++) tensor->shape[axis] = shape[axis];
    uint64_t bytes;
    if (!count_bytes(shape, tensor->rank, type, &bytes) || bytes > SIZE_MAX) {
        return refusal(ORT_INVALID_ARGUMENT, "no tensor can have the shape %t", tensor);
    }
    tensor->bytes = (size_t)bytes;
    return NULL;
}

static OrtStatus *CreateTensorWithDataAsOrtValue(const OrtMemoryInfo *info, void *data, size_t bytes,
                                                 const int64_t *shape, size_t rank, int type, OrtValue **out) {
    OrtValue value = {0};
    OrtStatus *status = require_host(info);
    if (!status) status = shaped_tensor(shape, rank, type, &value.tensor);
    if (status) return status;
    if (bytes < value.tensor.bytes) {
        return refusal(ORT_INVALID_ARGUMENT, "a tensor of shape %t takes %d bytes, but its data has %d", &value.tensor,
                       (int64_t)value.tensor.bytes, (int64_t)bytes);
    }
    value.tensor.data = data;
    return hand_out(&value, sizeof value, out);
}

static OrtStatus *CreateTensorAsOrtValue(OrtAllocator *allocator, const int64_t *shape, size_t rank, int type,
                                         OrtValue **out) {
    OrtValue value = {.owner = allocator};
    OrtStatus *status = shaped_tensor(shape, rank, type, &value.tensor);
    if (!status) status = AllocatorAlloc(allocator, value.tensor.bytes, &value.tensor.data);
    if (!status && (status = hand_out(&value, sizeof value, out))) allocator->free(allocator, value.tensor.data);
    return status;
}

static OrtValue *share_value(OrtValue *value) {
    if (value) ADD(&value->sharers, 1);
    return value;
}

static void ReleaseValue(OrtValue *value) {
    if (!value || ADD(&value->sharers, -1) >= 0) return;
    if (value->owner) value->owner->free(value->owner, value->tensor.data);
    free(value);
}

GETTER(IsTensor, OrtValue, int, 1)
GETTER(HasValue, OrtValue, int, 1)
GETTER(IsSparseTensor, OrtValue, int, 0)
GETTER(GetValueType, OrtValue, int, ONNX_TYPE_TENSOR)
GETTER(GetTensorMutableData, OrtValue, void *, object->tensor.data)
GETTER(GetTensorData, OrtValue, void *, object->tensor.data)
GETTER(GetTensorSizeInBytes, OrtValue, size_t, object->tensor.bytes)
GETTER(GetTensorMemoryInfo, OrtValue, const OrtMemoryInfo *, &host_memory)

static OrtStatus *TensorAt(OrtValue *value, const int64_t *position, size_t rank, void **out) {
    const FerruleTensor *tensor = &value->tensor;
    bool is_inside = rank == (size_t)tensor->rank;
    int64_t offset = 0;
    for (size_t axis = 0; is_inside && axis < rank; axis++) {
        is_inside = position[axis] >= 0 && position[axis] < tensor->shape[axis];
        if (is_inside) offset = offset * tensor->shape[axis] + position[axis];
    }
    if (!is_inside) return refusal(ORT_INVALID_ARGUMENT, "the position is outside a tensor of shape %t", tensor);
    *out = (char *)tensor->data + offset * element_types[tensor->type].bytes;
    return NULL;
}

static OrtStatus *GetTensorElementTypeAndShapeDataReference(const OrtValue *value, int *type, const int64_t **shape,
                                                            size_t *rank) {
    *type = value->tensor.type;
    *shape = value->tensor.rank ? value->tensor.shape : NULL;
    *rank = (size_t)value->tensor.rank;
    return NULL;
}

static OrtStatus *hand_out_type(const FerruleInfo *declared, OrtTypeInfo **out) {
    OrtTypeInfo info = {.type = declared->type, .rank = declared->rank, .axes = declared->axes};
    for (int axis = 0; axis < info.rank; axis++) info.shape[axis] = declared->shape[axis];
    return hand_out(&info, sizeof info, out);
}

static OrtStatus *GetTypeInfo(const OrtValue *value, OrtTypeInfo **out) {
    const FerruleTensor *tensor = &value->tensor;
    return hand_out_type(&(FerruleInfo){.type = tensor->type, .rank = tensor->rank, .shape = tensor->shape}, out);
}

static OrtStatus *GetTensorTypeAndShape(const OrtValue *value, OrtTypeInfo **out) { return GetTypeInfo(value, out); }

GETTER(CastTypeInfoToTensorInfo, OrtTypeInfo, const OrtTypeInfo *, object)
GETTER(GetOnnxTypeFromTypeInfo, OrtTypeInfo, int, ONNX_TYPE_TENSOR)
GETTER(GetTensorElementType, OrtTypeInfo, int, object->type)
GETTER(GetDimensionsCount, OrtTypeInfo, size_t, object->rank < 0 ? 0 : (size_t)object->rank)

static bool TensorTypeAndShape_HasShape(const OrtTypeInfo *info) { return info->rank >= 0; }

static OrtStatus *GetDimensions(const OrtTypeInfo *info, int64_t *sizes, size_t room) {
    for (int axis = 0; axis < info->rank && (size_t)axis < room; axis++) sizes[axis] = info->shape[axis];
    return NULL;
}

static OrtStatus *GetSymbolicDimensions(const OrtTypeInfo *info, const char **names, size_t room) {
    for (int axis = 0; axis < info->rank && (size_t)axis < room; axis++) names[axis] = info->axes ? info->axes[axis] : "";
    return NULL;
}

/* -1 if a size is free. */
static OrtStatus *GetTensorShapeElementCount(const OrtTypeInfo *info, size_t *out) {
    uint64_t count;
    *out = count_bytes(info->shape, info->rank, FERRULE_UINT8, &count) ? (size_t)count : SIZE_MAX;
    return NULL;
}
